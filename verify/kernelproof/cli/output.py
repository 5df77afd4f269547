"""Printing, and the options that commands share."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelproof.report.tables import Table

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")]
ArchiveOption = Annotated[Path, typer.Option("--archive", help="The archive's folder.")]


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps(document, indent=2))


def print_note(line: str) -> None:
    print(line, file=sys.stderr)


def print_table(table: Table, text_columns: int = 1) -> None:
    """Never wraps or cuts a cell, so that output can be searched. Columns after the text ones align right."""
    rows = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i]) for i, cell in enumerate(row))
        print("  ".join(cells).rstrip())


def finish(holds: bool) -> None:
    raise typer.Exit(0 if holds else 1)
