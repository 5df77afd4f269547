"""Printing, and the exit status."""

import json
import sys
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:  # it imports NumPy, which `main` wants to do itself
    from kernelproof.report.tables import Table


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps(document, indent=2))


def as_text(line: str) -> str:
    """A record's escapes and line ends must not reach the terminal, where they could draw another verdict."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)


def print_lines(*lines: str) -> None:
    print("\n".join(map(as_text, lines)), flush=True)


def print_note(line: str) -> None:
    print(as_text(line), file=sys.stderr)


def print_table(table: "Table", text_columns: int = 1) -> None:
    """Never wraps or cuts a cell, so that output can be searched. Columns after the text ones align right."""
    rows = [list(map(as_text, row)) for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i]) for i, cell in enumerate(row))
        print("  ".join(cells).rstrip())


def finish(holds: bool) -> None:
    raise typer.Exit(0 if holds else 1)
