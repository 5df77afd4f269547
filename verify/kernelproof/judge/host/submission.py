"""A solution that is fit to be judged on a board."""

import ast
from dataclasses import dataclass
from pathlib import Path

import check_equivalence
from kernelproof.boards.board import Board
from kernelproof.boards.registry import find_board
from kernelproof.errors import InputError
from kernelproof.records.files import read_source
from kernelproof.solution.equivalence import declared_board, header_line


@dataclass(frozen=True)
class Submission:
    path: Path
    source: bytes
    board: Board


def _may_define(tree: ast.Module, name: str) -> bool:
    """Errs towards yes: the worker finds out for certain."""
    fields = ("name", "id", "asname", "value")
    return any(getattr(node, field, None) in (name, "*") for node in ast.walk(tree) for field in fields)


def read_submission(path: Path) -> Submission:
    source = read_source(path)
    tree = check_equivalence.parse(source, str(path))
    if (name := declared_board(source)) is None:
        raise InputError(f"{path}: the first line must be `{header_line('<board>')}`")
    try:
        board = find_board(name)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    for function in board.entry_points:
        if not _may_define(tree, function):
            raise InputError(f"{path}: defines no `{function}`, which {board.name} calls")
    return Submission(path, source, board)
