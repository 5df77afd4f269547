"""Chooses the loader for a path, or for the source that an archive has stored."""

from collections.abc import Callable, Sequence
from pathlib import Path

from kernelproof.archive.audit import Claim
from kernelproof.errors import InputError
from kernelproof.formats.loaders import board_folder, definition, gpu_mode, python_file, solution_json
from kernelproof.formats.loaders.sizes import parse_sizes
from kernelproof.judge.host.submission import Submission, submission_to
from kernelproof.plugin.board import Board
from kernelproof.plugin.registry import find_board
from kernelproof.records.origin import Origin
from kernelproof.solution.sources import read_solution

# Each takes the source, and the place that its messages are to name.
LOADERS: dict[str, Callable[[Origin, Path], Board]] = {
    python_file.PLAIN: python_file.board_of,
    python_file.KERNELBENCH: python_file.board_of,
    definition.SOL_EXECBENCH: definition.board_of,
    definition.FLASHINFER_BENCH: definition.board_of,
    gpu_mode.GPU_MODE: gpu_mode.board_of,
}
MARKERS = (definition.DEFINITION, definition.WORKLOADS, gpu_mode.TASK, board_folder.PROJECT)
DATA_SUFFIXES = (".json", ".jsonl", ".yml", ".yaml")


def _origin_at(path: Path, sizes: dict[str, str]) -> Origin:
    if not path.is_dir():
        if path.suffix in DATA_SUFFIXES and path.exists():
            names = f"{definition.DEFINITION} and {definition.WORKLOADS}, or {gpu_mode.TASK}"
            raise InputError(f"{path}: a problem that is no Python file is a folder, with files named {names}")
        return python_file.read(path, sizes)
    if (path / definition.DEFINITION).exists():
        return definition.read(path, sizes)
    if (path / gpu_mode.TASK).exists():
        return gpu_mode.read(path, sizes)
    if board_folder.is_one(path):
        return board_folder.read(path, sizes)
    expected = f"{definition.DEFINITION}, {gpu_mode.TASK}, {board_folder.PROJECT} or {board_folder.CASES}"
    raise InputError(f"{path}: is no problem's folder, which has a {expected}")


def board_from(origin: Origin, where: Path, sandbox: bool) -> Board:
    if origin.format == board_folder.BOARD:
        return board_folder.board_of(origin, where, sandbox)
    if origin.format not in LOADERS:
        raise InputError(f'{where}: this kernelproof does not know the problem\'s format, "{origin.format}"')
    if origin.entry not in origin.files:
        raise InputError(f"{where}: the problem's source lacks {origin.entry}")
    return LOADERS[origin.format](origin, where)


def read_problem(path: Path, assignments: Sequence[str], sandbox: bool) -> Board:
    """`assignments` are what `--set` gave. A folder may be named by the file that marks it."""
    path = path.parent if path.name in MARKERS and path.is_file() else path
    return board_from(_origin_at(path, parse_sizes(assignments)), path, sandbox)


def read_answer(path: Path, board: Board) -> Submission:
    """A solution to a problem that `read_problem` has loaded."""
    if path.suffix == ".json" and not path.is_dir():
        return submission_to(board, solution_json.read(path, board))
    return submission_to(board, read_solution(path))


def board_to_rerun(claim: Claim, sandbox: bool) -> Board:
    """From the archive alone where that holds the board's source, and otherwise the one that is installed."""
    if not (claim.evidence and (origin := claim.evidence.board.origin)):
        return find_board(claim.result.problem)
    board = board_from(origin, where := claim.evidence.stored_board.path, sandbox)
    if board.name != claim.result.problem:
        raise InputError(f"{where}: its source gives the board {board.name}, not {claim.result.problem}")
    return board
