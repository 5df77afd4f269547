"""The `renew` command."""

from pathlib import Path
from typing import Annotated

import typer

from kernelproof.archive import update
from kernelproof.cli.options import JsonFlag, archive_at
from kernelproof.cli.output import print_json, print_lines


def renew(
    archive: Annotated[Path, typer.Argument(help="The archive's folder.")] = Path(), as_json: JsonFlag = False
) -> None:
    """Renew an archive's generated figures and checksums. It refuses if any evidence has changed."""
    accepted = update.renew(archive_at(archive))
    if as_json:
        print_json({"archive": str(archive), "accepted": accepted})
    else:
        print_lines(*(f"{name}: accepted" for name in accepted), f"{archive}: the figures and checksums are current")
