#!/usr/bin/env python3
"""Says whether two Python files are the same program, apart from comments, docstrings and layout.

usage: check_equivalence.py A B

Prints EQUIVALENT (exit 0) or DIFFERENT (exit 1); wrong use or an unreadable file is exit 2.
Neither file is run. This file needs only the standard library and works when copied out alone.
"""

import ast
import functools
import hashlib
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

SPELLING_FIELDS = {"kind", "type_comment", "type_ignores"}
Documented = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
DOCSTRING_READERS = {ascii(name) for name in ("__doc__", "getdoc", "doctest", "pydoc")}
END_OF_LIST = object()


class SourceError(Exception):
    """A file that cannot be read as Python. The message names the file and the cause."""


class Tokens(NamedTuple):
    """A tree in prefix order. Fields are named and lists closed, so equal texts mean equal trees."""

    texts: list[str]
    lines: list[int]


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


def _without_docstring(node: Documented, keep_docstrings: bool) -> list[ast.stmt]:
    body = node.body
    if not keep_docstrings and ast.get_docstring(node, clean=False) is not None:
        body = body[1:]
    return [] if len(body) == 1 and isinstance(body[0], ast.Pass) else body


@functools.cache
def _meaningful_fields(fields: tuple[str, ...]) -> list[str]:
    return sorted(set(fields) - SPELLING_FIELDS)


def _flatten(tree: ast.Module, keep_docstrings: bool) -> Tokens:
    """In a form that every Python version agrees on: absent and empty fields are left out."""
    texts: list[str] = []
    lines: list[int] = []
    pending: list[object] = [tree]
    line = 1
    while pending:
        item = pending.pop()
        if isinstance(item, ast.AST):
            line = getattr(item, "lineno", line)
            fields = {}
            for field in _meaningful_fields(item._fields):
                value = getattr(item, field, None)
                if field == "body" and isinstance(item, Documented):
                    value = _without_docstring(item, keep_docstrings)
                elif field == "values" and isinstance(item, ast.JoinedStr):  # some versions pad with empty pieces
                    value = [part for part in item.values if getattr(part, "value", None) != ""]
                if value is not None and value != []:
                    fields[field] = value
            texts.append(f"{type(item).__name__}({','.join(fields)})")
            pending += reversed(fields.values())
        elif isinstance(item, list):
            texts.append("[")
            pending.append(END_OF_LIST)
            pending += reversed(item)
        elif item is END_OF_LIST:
            texts.append("]")
        else:
            texts.append(hex(item) if type(item) is int else ascii(item))  # decimal conversion has a length limit
        lines.append(line)
    return Tokens(texts, lines)


def tokens(tree: ast.Module) -> Tokens:
    """Docstrings count only in a program that may read them."""
    flat = _flatten(tree, keep_docstrings=False)
    return flat if DOCSTRING_READERS.isdisjoint(flat.texts) else _flatten(tree, keep_docstrings=True)


def digest(tree: ast.Module) -> str:
    """A SHA-256 that equivalent programs share."""
    return hashlib.sha256("\n".join(tokens(tree).texts).encode()).hexdigest()


def first_difference(a: ast.Module, b: ast.Module) -> Difference | None:
    left, right = tokens(a), tokens(b)
    for index, (text_a, text_b) in enumerate(zip(left.texts, right.texts, strict=True)):
        if text_a != text_b:
            return Difference(left.lines[index], right.lines[index])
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
