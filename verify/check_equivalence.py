#!/usr/bin/env python3
"""Says whether two Python files are the same program, apart from comments, docstrings and layout.

usage: check_equivalence.py A B

Prints EQUIVALENT (exit 0) or DIFFERENT (exit 1); wrong use or an unreadable file is exit 2.
Neither file is run. This file needs only the standard library and works when copied out alone.
"""

import ast
import hashlib
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

SPELLING_FIELDS = {"kind", "type_comment", "type_ignores"}
DOCUMENTED_NODES = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
DOCSTRING_READERS = {"__doc__", "getdoc"}
END_OF_LIST = object()


class SourceError(Exception):
    """A file that cannot be read as Python. The message names the file and the cause."""


class Token(NamedTuple):
    text: str
    line: int


class Difference(NamedTuple):
    line_a: int
    line_b: int


def parse(source: bytes, name: str) -> ast.Module:
    # Parsing bytes, not text, honours a BOM or a coding line exactly as an import would.
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except SyntaxError as error:
        place = f"line {error.lineno}: " if error.lineno else ""
        raise SourceError(f"{name}: not valid Python: {place}{error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise SourceError(f"{name}: not valid Python: {error or 'nested too deeply'}") from None


def parse_file(path: Path) -> ast.Module:
    try:
        return parse(path.read_bytes(), str(path))
    except OSError as error:
        raise SourceError(f"{path}: {error.strerror}") from None


def _reads_docstrings(tree: ast.Module) -> bool:
    names = (getattr(node, field, None) for node in ast.walk(tree) for field in ("id", "attr", "name", "value"))
    return any(isinstance(name, str) and name in DOCSTRING_READERS for name in names)


def _fields(node: ast.AST, keep_docstrings: bool) -> Iterator[tuple[str, object]]:
    """The fields that carry meaning, in a form that every Python version agrees on."""
    for field, value in sorted(ast.iter_fields(node), key=lambda item: item[0]):
        if field == "body" and isinstance(node, DOCUMENTED_NODES):
            if not keep_docstrings and ast.get_docstring(node, clean=False) is not None:
                value = value[1:]
            if len(value) == 1 and isinstance(value[0], ast.Pass):
                value = []
        if isinstance(node, ast.JoinedStr):  # some versions pad f-strings with empty pieces
            value = [part for part in value if not (isinstance(part, ast.Constant) and part.value == "")]
        if field not in SPELLING_FIELDS and value is not None and value != []:
            yield field, value


def tokens(tree: ast.Module) -> Iterator[Token]:
    """The tree in prefix order. Fields are named and lists closed, so equal sequences mean equal trees."""
    keep_docstrings = _reads_docstrings(tree)
    pending: list[tuple[object, int]] = [(tree, 1)]
    while pending:
        item, line = pending.pop()
        children: list[object] = []
        if isinstance(item, ast.AST):
            line = getattr(item, "lineno", line)
            fields = dict(_fields(item, keep_docstrings))
            text, children = f"{type(item).__name__}({','.join(fields)})", list(fields.values())
        elif isinstance(item, list):
            text, children = "[", [*item, END_OF_LIST]
        elif item is END_OF_LIST:
            text = "]"
        elif type(item) is int:
            text = hex(item)  # decimal conversion has a length limit
        else:
            text = ascii(item)
        yield Token(text, line)
        pending.extend((child, line) for child in reversed(children))


def digest(tree: ast.Module) -> str:
    """A SHA-256 that equivalent programs share."""
    return hashlib.sha256("\n".join(token.text for token in tokens(tree)).encode()).hexdigest()


def first_difference(a: ast.Module, b: ast.Module) -> Difference | None:
    for left, right in zip(tokens(a), tokens(b), strict=True):
        if left.text != right.text:
            return Difference(left.line, right.line)
    return None


def describe(difference: Difference | None, a: object, b: object) -> str:
    if difference is None:
        return "EQUIVALENT"
    return f"DIFFERENT\nfirst at {a}:{difference.line_a} and {b}:{difference.line_b}"


def main(arguments: list[str]) -> int:
    if len(arguments) != 2:
        print("usage: check_equivalence.py A B", file=sys.stderr)
        return 2
    try:
        difference = first_difference(*(parse_file(Path(argument)) for argument in arguments))
    except SourceError as error:
        print(error, file=sys.stderr)
        return 2
    print(describe(difference, *arguments))
    return 0 if difference is None else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
