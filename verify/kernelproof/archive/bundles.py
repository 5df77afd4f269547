"""The kernel library's bundles, beside what is published."""

from collections.abc import Sequence
from pathlib import Path

from kernelproof.archive.layout import Entry
from kernelproof.archive.outputs import write_file
from kernelproof.boards.registry import BOARDS, OPEN_MODELS, PIPELINES, find_board
from kernelproof.errors import InputError
from kernelproof.solution.bundle import bundle
from kernelproof.solution.equivalence import is_same_program
from kernelproof.solution.sources import read_solution, solution_of_file

OTHERS = (*PIPELINES, *OPEN_MODELS)  # that the library solves, beside the challenge's boards


def _bundles(board: str | None, by_default: Sequence[str]) -> dict[str, bytes]:
    if board and find_board(board).name not in (*BOARDS, *OTHERS):
        raise InputError(f"the kernel library has no solution for {board}")
    return {name: bundle(name, find_board(name).entry_points) for name in ([board] if board else by_default)}


def _currency(source: bytes, published: Path) -> str:
    if not published.exists():
        return "unpublished"
    return (
        "current"
        if is_same_program(solution_of_file(Path("the bundle"), source), read_solution(published))
        else "outdated"
    )


def check_bundles(board: str | None, root: Path) -> dict[str, str]:
    """By default the challenge's boards, and the others that the archive has."""
    sources = _bundles(board, [*BOARDS, *(name for name in OTHERS if Entry(root, name).result.exists())])
    return {name: _currency(source, Entry(root, name).solution("file")) for name, source in sources.items()}


def write_bundles(board: str | None, folder: Path) -> dict[str, str]:
    """Gives each board's file."""
    sources = _bundles(board, [*BOARDS, *OTHERS])
    for name, source in sources.items():
        write_file(folder / f"{name}.py", source)
    return {name: str(folder / f"{name}.py") for name in sources}
