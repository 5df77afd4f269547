#!/usr/bin/env python3
"""Says whether two Python files are the same program, apart from comments, docstrings and layout.

usage: check_equivalence.py A B

Prints EQUIVALENT (exit 0) or DIFFERENT (exit 1); wrong use or an unreadable file is exit 2.
Neither file is run. This file needs only the standard library and works when copied out alone.
"""

import ast
import functools
import hashlib
import importlib.util
import itertools
import re
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

SPELLING_FIELDS = {"kind", "type_comment", "type_ignores"}
Documented = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
DOCSTRING_READERS = {ascii(name) for name in ("__doc__", "getdoc", "doctest", "pydoc")}
# The usual ways from a program to its own comments, docstrings or line numbers.
TEXT_READERS = {
    *("getsource", "getsourcelines", "findsource", "getcomments", "getsourcefile", "getfile", "getabsfile"),
    *("getframeinfo", "getouterframes", "getinnerframes", "code_context", "linecache", "get_source", "help"),
    *("format_stack", "extract_stack", "print_stack", "format_exc", "format_tb", "extract_tb"),
    *("__file__", "__cached__", "__loader__", "__spec__", "__firstlineno__", "f_lineno", "tb_lineno"),
    *("co_filename", "co_consts", "co_firstlineno", "co_lines", "co_positions", "co_linetable"),
}
TRITON_SOURCE = {"src", "raw_src", "_src", "cache_key", "starting_line_number"}  # attributes of a @triton.jit function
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
            tree = ast.parse(source)
            vars(tree)["source"] = source  # for programs that can read it
            return tree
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


def _fields(node: ast.AST, keep_docstrings: bool) -> dict[str, object]:
    """Those that are neither absent nor empty, since Python's versions differ in which of them a node has."""
    fields = {}
    for field in _meaningful_fields(node._fields):
        value = getattr(node, field, None)
        if field == "body" and isinstance(node, Documented):
            value = _without_docstring(node, keep_docstrings)
        elif field == "values" and isinstance(node, ast.JoinedStr):  # some versions pad with empty pieces
            value = [part for part in node.values if getattr(part, "value", None) != ""]
        if value is not None and value != []:
            fields[field] = value
    return fields


def _flatten(tree: ast.Module, keep_docstrings: bool) -> Tokens:
    """In a form that every Python version agrees on."""
    texts: list[str] = []
    lines: list[int] = []
    pending: list[object] = [tree]
    line = 1
    while pending:
        item = pending.pop()
        if type(item) is ast.Name:  # the commonest node by far, and the general way would give the same
            line = item.lineno
            texts += ("Name(ctx,id)", f"{type(item.ctx).__name__}()", ascii(item.id))
            lines += (line, line)
        elif isinstance(item, ast.AST):
            line, fields = getattr(item, "lineno", line), _fields(item, keep_docstrings)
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
    """A SHA-256 that equivalent programs share. Records hold it, so it never covers more than the tokens."""
    return hashlib.sha256("\n".join(tokens(tree).texts).encode()).hexdigest()


def _names_in(node: ast.AST) -> list[str]:
    """A string counts by its words, as it may go to `getattr`, or be a field for `format`."""
    if isinstance(node, ast.Constant):
        return re.findall(r"\w+", node.value) if isinstance(node.value, str) and _may_be_code(node.value) else []
    names = (getattr(node, field, None) for field in ("id", "attr", "module"))
    return [*filter(None, names), *([node.name] if isinstance(node, ast.alias) else [])]


def _may_be_code(text: str) -> bool:
    return text.isidentifier() or bool(re.search(r"[\w)\]}][.(]\w|\{[.\[]|__\w+__", text))


def reads_its_text(tree: ast.Module) -> bool:
    """Errs towards yes. The readers of docstrings that `tokens` knows by name need only those compared."""
    nodes = list(ast.walk(tree))
    prose = {id(node.value) for node in nodes if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)}
    kernels = {node.name for node in nodes if isinstance(node, ast.FunctionDef) and node.decorator_list}
    for node in nodes:
        names = set() if id(node) in prose else set(_names_in(node))
        if isinstance(node, ast.Constant):
            if names & (TEXT_READERS - {"help"}) or ("__doc__" in names and node.value != "__doc__"):
                return True
        elif names & TEXT_READERS:
            return True
        if isinstance(node, ast.Attribute) and node.attr in TRITON_SOURCE and getattr(node.value, "id", "") in kernels:
            return True
    return False


def _lines(tree: ast.Module) -> list[str]:
    return importlib.util.decode_source(vars(tree)["source"]).split("\n")


def first_difference(a: ast.Module, b: ast.Module) -> Difference | None:
    """Of trees from `parse`. The text, too, is compared if the programs can reach it."""
    left, right = tokens(a), tokens(b)
    for index, (text_a, text_b) in enumerate(zip(left.texts, right.texts, strict=True)):
        if text_a != text_b:
            return Difference(left.lines[index], right.lines[index])
    if reads_its_text(a):
        for number, (line_a, line_b) in enumerate(itertools.zip_longest(_lines(a), _lines(b)), 1):
            if line_a != line_b:
                return Difference(number, number)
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
