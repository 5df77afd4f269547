"""A solution that is fit to be judged on a board."""

import ast
import sys
from dataclasses import dataclass
from pathlib import Path

from kernelproof.errors import InputError
from kernelproof.plugin.board import Board
from kernelproof.plugin.registry import find_board
from kernelproof.solution.sources import MANIFEST, Solution, header_line, read_solution, top_level_modules

JUDGES_MODULES = (
    "kernelproof",
    "check_equivalence",
    "torch",
    "triton",
    "numpy",
    "pydantic",
    "psutil",
    "pynvml",
    "cuda",
)


@dataclass(frozen=True)
class Submission:
    solution: Solution
    board: Board

    @property
    def path(self) -> Path:
        return self.solution.path


def _may_define(tree: ast.Module, name: str) -> bool:
    """Errs towards yes: the worker finds out for certain."""
    fields = ("name", "id", "asname", "value")
    return any(getattr(node, field, None) in (name, "*") for node in ast.walk(tree) for field in fields)


def _board_of(solution: Solution, given: str | None) -> Board:
    if (name := solution.board or given) is None:
        if solution.manifest:
            raise InputError(f"{solution.where(MANIFEST)}: names no `board`; add one, or give --board or --problem")
        remedy = f"or give --board or --problem, or judge a folder with a {MANIFEST}"
        raise InputError(f"{solution.path}: the first line must be `{header_line('<board>')}`; {remedy}")
    if given not in (None, name):
        raise InputError(f"{solution.path}: names the board {name}, but --board is {given}")
    try:
        return find_board(name)
    except InputError as error:
        raise InputError(f"{solution.path}: {error}") from None


def _require_no_shadows(solution: Solution, board: Board) -> None:
    taken = {*JUDGES_MODULES, *sys.stdlib_module_names, *board.shared_modules, board.package, *board.private_modules}
    for path, name in top_level_modules(map(solution.where, solution.files), solution.import_paths(solution.path)):
        if name in taken:
            raise InputError(f"{path}: would shadow the module `{name}`; rename it")


def submission_to(board: Board, solution: Solution) -> Submission:
    trees = solution.trees()
    if solution.board not in (None, board.name):
        raise InputError(f"{solution.path}: names the board {solution.board}, but the problem is {board.name}")
    _require_no_shadows(solution, board)
    for function in board.defined_names:
        if not _may_define(trees[solution.entry], function):
            raise InputError(f"{solution.where(solution.entry)}: defines no `{function}`, which {board.name} calls")
    return Submission(solution, board)


def read_submission(path: Path, board_name: str | None = None) -> Submission:
    """`board_name` is for a file that names none."""
    solution = read_solution(path)
    solution.trees()  # a file that is no Python is told so, whatever its first line
    return submission_to(_board_of(solution, board_name), solution)
