"""Printing and writing, and the options that commands share."""

import itertools
import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelproof.archive.checksums import archive_owning
from kernelproof.archive.writing import write_atomically
from kernelproof.errors import InputError
from kernelproof.report.tables import Table

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")]
ArchiveOption = Annotated[Path, typer.Option("--archive", help="The archive's folder.")]


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps(document, indent=2))


def as_text(line: str) -> str:
    """A record's escapes and line ends must not reach the terminal, where they could draw another verdict."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)


def print_lines(*lines: str) -> None:
    print("\n".join(map(as_text, lines)), flush=True)


def print_note(line: str) -> None:
    print(as_text(line), file=sys.stderr)


def print_table(table: Table, text_columns: int = 1) -> None:
    """Never wraps or cuts a cell, so that output can be searched. Columns after the text ones align right."""
    rows = [list(map(as_text, row)) for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i]) for i, cell in enumerate(row))
        print("  ".join(cells).rstrip())


def _require_outside_archives(path: Path) -> None:
    if root := archive_owning(path):
        raise InputError(f"{path}: cannot write there: it would break the checksums of the archive in {root}")


def can_write_in(folder: Path) -> bool:
    _require_outside_archives(folder)
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return existing.is_dir() and os.access(existing, os.W_OK)


def can_write_file(path: Path) -> bool:
    _require_outside_archives(path)
    return can_write_in(path.parent) and not path.is_dir()


def require_writable_file(path: Path, suffix: str) -> None:
    """The suffix is required so that a slip of the hand cannot overwrite a record or a submission."""
    if path.suffix.lower() != suffix:
        raise InputError(f"{path}: give a name that ends in {suffix}")
    if not can_write_file(path):
        raise InputError(f"{path}: cannot write a file there")


def new_file(folder: Path, stem: str) -> Path:
    names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    return next(path for name in names if not (path := folder / f"{name}.json").exists())


def write_file(path: Path, content: bytes) -> None:
    _require_outside_archives(path)
    write_atomically(Path(os.path.realpath(path)), content)


def finish(holds: bool) -> None:
    raise typer.Exit(0 if holds else 1)
