"""The `attest` command."""

from pathlib import Path
from typing import Annotated

import typer

from kernelproof.archive import publication
from kernelproof.archive.audit import audit
from kernelproof.archive.handbacks import signed_rerun, write_handback
from kernelproof.archive.layout import find_archive, signature_of
from kernelproof.archive.outputs import require_folder_for_runs
from kernelproof.cli.options import ArchiveOption, JsonFlag, archive_at
from kernelproof.cli.output import print_json, print_lines
from kernelproof.errors import InputError


def attest(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN.json...")],
    key: Annotated[Path, typer.Option(help="Your SSH private key, or a public key whose private one ssh-agent has.")],
    archive: ArchiveOption = Path(),
    out: Annotated[
        Path | None, typer.Option(help="Store nothing, and sign reruns into one file in this folder, for the owner.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Vouch for a run in the archive: sign an in-toto statement about it with your SSH key."""
    if out:
        require_folder_for_runs(out)
        evidence = audit(archive_at(root := find_archive(archive))).evidence
        path = write_handback([signed_rerun(run, root, evidence, key) for run in runs], key, out)
        document = {"handback": str(path)}
    elif runs[1:]:
        raise InputError("several runs are signed only into a file to hand back; give --out, or one run")
    else:
        path = publication.attest(runs[0], archive_at(archive), key)
        document = {"statement": str(path), "signature": str(signature_of(path))}
    if as_json:
        print_json(document)
    else:
        print_lines(f"Signed: {path}")
