"""The `bundle` command."""

from pathlib import Path
from typing import Annotated

import typer

from kernelproof.archive.bundles import check_bundles, write_bundles
from kernelproof.archive.layout import find_archive
from kernelproof.cli.options import JsonFlag
from kernelproof.cli.output import finish, print_json, print_lines


def bundle(
    board: Annotated[str | None, typer.Argument(help="Default: every board.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Only say whether the published file is current.")] = False,
    out: Annotated[Path, typer.Option(help="The folder for <board>.py.")] = Path("build"),
    archive: Annotated[Path | None, typer.Option(help="The archive that --check reads.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Build one-file submissions from the kernel library."""
    outcomes = check_bundles(board, find_archive(archive)) if check else write_bundles(board, out)
    if as_json:
        print_json({"boards": [{"name": name, "status" if check else "file": to} for name, to in outcomes.items()]})
    else:
        print_lines(*(f"{name}: {outcome}" for name, outcome in outcomes.items()))
    finish(not check or set(outcomes.values()) == {"current"})
