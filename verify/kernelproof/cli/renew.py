"""The `renew` command."""

from pathlib import Path
from typing import Annotated

import typer

from kernelproof.archive import update
from kernelproof.cli.options import JsonFlag, archive_at
from kernelproof.cli.output import print_json, print_lines
from kernelproof.cli.progress import working


def renew(
    archive: Annotated[Path, typer.Argument(help="The archive's folder.")] = Path(), as_json: JsonFlag = False
) -> None:
    """Renew an archive's generated figures and checksums. It refuses if any evidence has changed."""
    with working(f"Renewing {archive}"):
        renewal = update.renew(archive_at(archive))
    if as_json:
        return print_json({"archive": str(archive), **renewal._asdict()})
    if renewal.migrated_from:
        print_lines(f"{archive}: migrated from format {renewal.migrated_from}, which older releases need")
    for page, requests in renewal.unanswered.items():
        print_lines(*(f'{page}: no record gives the figure "{request}"' for request in requests))
    print_lines(
        *(f"{name}: accepted" for name in renewal.accepted), f"{archive}: the figures and checksums are now current"
    )
