"""What can be known of a submission without running it."""

import re
from collections.abc import Iterator
from pathlib import Path

import check_equivalence

HEADER = re.compile(rb"(?:\xef\xbb\xbf)?# okc: problem=([\w-]+)[ \t]*(?:\r|\n|$)")


def header_line(board: str) -> str:
    return f"# okc: problem={board}"


def declared_board(source: bytes) -> str | None:
    match = HEADER.match(source)
    return match[1].decode() if match else None


def ast_digest(source: bytes) -> str:
    return check_equivalence.digest(check_equivalence.parse(source, "the judged file"))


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
