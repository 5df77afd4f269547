"""The `redact` command."""

import os
import re
from pathlib import Path
from typing import Annotated

import typer

from kernelproof.archive.outputs import require_writable_file, write_file
from kernelproof.cli.options import JsonFlag
from kernelproof.cli.output import print_json, print_lines
from kernelproof.errors import InputError

PatternOption = Annotated[
    list[str] | None, typer.Option(help="Remove what matches this regular expression. Repeatable. Default: all.")
]
OutOption = Annotated[Path | None, typer.Option(help="A new file. Default: FILE with .redacted.py for .py.")]


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"--pattern {pattern}: not a regular expression: {error}") from None


def redact(file: Path, pattern: PatternOption = None, out: OutOption = None, as_json: JsonFlag = False) -> None:
    """Write an equivalent copy of a Python file without the comments and docstrings that match a pattern."""
    from kernelproof.solution.redaction import redacted  # libcst is slow to import, and `--help` loads every command

    out = out or file.parent / f"{file.stem}.redacted.py"
    # What is there may be the original under another name, or another file's original.
    if os.path.lexists(out) or os.path.lexists(os.path.realpath(out)):
        raise InputError(f"{out}: exists, and redact replaces no file; delete it, or give --out a new name")
    require_writable_file(out, ".py")
    copy = redacted(file, [_compiled(text) for text in pattern or [""]])
    write_file(out, copy.content)
    if as_json:
        print_json({"out": str(out), "equivalent": True, "comments": copy.comments, "docstrings": copy.docstrings})
    else:
        print_lines(
            f"Wrote {out}, which is EQUIVALENT. Removed comments: {copy.comments}, docstrings: {copy.docstrings}."
        )
