"""What can be known of a submission without running it."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import check_equivalence
from kernelproof.archive.files import read_source
from kernelproof.errors import InputError
from kernelproof.problems.board import Board
from kernelproof.problems.registry import find_board

HEADER = re.compile(rb"(?:\xef\xbb\xbf)?# okc: problem=([\w-]+)[ \t]*(?:\r|\n|$)")
LONGEST_OPAQUE_LITERAL = 4096
SHORT_NUMBER = re.compile(r"([-+]?\d{0,20}\.?\d{0,20}([eE][-+]?\d{1,3})?|0x[0-9a-fA-F]{1,16})")


@dataclass(frozen=True)
class Submission:
    path: Path
    source: bytes
    board: Board


def header_line(board: str) -> str:
    return f"# okc: problem={board}"


def declared_board(source: bytes) -> str | None:
    match = HEADER.match(source)
    return match[1].decode() if match else None


def ast_digest(source: bytes) -> str:
    return check_equivalence.digest(check_equivalence.parse(source, "the judged file"))


def _is_table(text: str | bytes) -> bool:
    return isinstance(text, str) and all(SHORT_NUMBER.fullmatch(cell.strip()) for cell in re.split("[,;\n]", text))


def encoded_line(source: bytes) -> int | None:
    """The line of a literal that is long and has no words in it, as packed code would be."""
    for node in ast.walk(check_equivalence.parse(source, "the submission")):
        if isinstance(node, ast.Constant) and isinstance(text := node.value, str | bytes):
            gaps = sum(character in (" ", 32) for character in text)
            if len(text) > LONGEST_OPAQUE_LITERAL and gaps < len(text) / 100 and not _is_table(text):
                return node.lineno
    return None


def is_same_program(a: bytes, b: bytes) -> bool:
    trees = (check_equivalence.parse(source, "a judged file") for source in (a, b))
    return a == b or not check_equivalence.first_difference(*trees)


def equivalence_faults(board: str, source: bytes, path: Path, judged: bytes, judged_path: Path) -> Iterator[str]:
    if declared_board(source) != board:
        yield f"{path}: the first line is not `{header_line(board)}`"
    if source != judged:
        trees = check_equivalence.parse(source, str(path)), check_equivalence.parse(judged, str(judged_path))
        if difference := check_equivalence.first_difference(*trees):
            yield f"{path}:{difference.line_a} differs from line {difference.line_b} of the judged file"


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
