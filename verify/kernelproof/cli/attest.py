"""The `attest` command."""

from pathlib import Path
from typing import Annotated

import typer

from kernelproof.archive import publication
from kernelproof.archive.layout import signature_of
from kernelproof.cli.options import ArchiveOption, JsonFlag, archive_at
from kernelproof.cli.output import print_json, print_lines


def attest(
    run: Annotated[Path, typer.Argument(metavar="RUN.json")],
    key: Annotated[Path, typer.Option(help="Your SSH private key, or a public key whose private one ssh-agent has.")],
    archive: ArchiveOption = Path(),
    as_json: JsonFlag = False,
) -> None:
    """Vouch for a run in the archive: sign an in-toto statement about it with your SSH key."""
    statement = publication.attest(run, archive_at(archive), key)
    if as_json:
        print_json({"statement": str(statement), "signature": str(signature_of(statement))})
    else:
        print_lines(f"Signed: {statement}")
