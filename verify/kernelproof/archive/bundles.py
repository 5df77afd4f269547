"""The kernel library's bundles, beside what is published."""

from collections.abc import Sequence
from pathlib import Path

from kernelproof.archive.layout import Entry
from kernelproof.archive.outputs import write_file
from kernelproof.errors import InputError
from kernelproof.plugin.board import CHALLENGE, Board
from kernelproof.plugin.registry import find_board, shipped_boards
from kernelproof.solution.bundle import bundle, has_entry_point
from kernelproof.solution.equivalence import is_same_program
from kernelproof.solution.sources import read_solution, solution_of_file


def _solved_boards() -> list[Board]:
    return [board for board in shipped_boards() if has_entry_point(board.name)]


def _bundles(name: str | None, by_default: Sequence[Board]) -> dict[str, bytes]:
    if name and not has_entry_point(find_board(name).name):
        raise InputError(f"the kernel library has no solution for {name}")
    boards = [find_board(name)] if name else by_default
    return {board.name: bundle(board.name, board.entry_points) for board in boards}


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
    if not (root / "boards").is_dir():
        raise InputError(f"{root}: not an archive: it has no boards/")
    expected = [own for own in _solved_boards() if own.suite == CHALLENGE or Entry(root, own.name).result.exists()]
    sources = _bundles(board, expected)
    return {name: _currency(source, Entry(root, name).solution("file")) for name, source in sources.items()}


def write_bundles(board: str | None, folder: Path) -> dict[str, str]:
    """Gives each board's file."""
    sources = _bundles(board, _solved_boards())
    for name, source in sources.items():
        write_file(folder / f"{name}.py", source)
    return {name: str(folder / f"{name}.py") for name in sources}
