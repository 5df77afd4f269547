"""Commands that fill an archive: `bundle`, `publish` and `attest`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kernelproof.archive import publish as publishing
from kernelproof.archive.bundles import check_bundles, write_bundles
from kernelproof.archive.layout import entry_label, find_archive, signature_of
from kernelproof.cli.options import ArchiveOption, JsonFlag, archive_at
from kernelproof.cli.output import finish, print_json, print_lines
from kernelproof.errors import InputError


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
        print("\n".join(f"{name}: {outcome}" for name, outcome in outcomes.items()))
    finish(not check or set(outcomes.values()) == {"current"})


def publish(
    run: Annotated[Path, typer.Argument(metavar="RUN.json")],
    rerun: Annotated[bool, typer.Option("--rerun", help="Store it as a rerun of the published code.")] = False,
    archive: ArchiveOption = Path(),
    team: Annotated[str | None, typer.Option(help="Default: the solution's, else the archive's own.")] = None,
    baseline_note: Annotated[str | None, typer.Option(help="Why the baseline is off the official one.")] = None,
    as_json: JsonFlag = False,
    answer: Annotated[str | None, typer.Option(help="With --rerun: why this stored rerun does not stand.")] = None,
) -> None:
    """Write a full, passed run into an archive: all of its files or none."""
    if answer is not None and not rerun:
        raise InputError("--answer answers a rerun, so it needs --rerun")
    if rerun:
        reproduction = publishing.publish_rerun(run, archive_at(archive), answer)
        document = asdict(reproduction)
        stored = "answer" if answer else "rerun"
        label = entry_label(reproduction.board, reproduction.entry)
        line = f"{label}: {stored} stored, {reproduction.outcome}: {reproduction.detail}"
    else:
        entry, result = publishing.publish(run, archive_at(archive), team, baseline_note)
        document, line = result.model_dump(mode="json"), f"{entry.label}: published at {result.speedup:.3f}x"
    if as_json:
        print_json(document)
    else:
        print_lines(line)


def attest(
    run: Annotated[Path, typer.Argument(metavar="RUN.json")],
    key: Annotated[Path, typer.Option(help="Your SSH private key, or a public key whose private one ssh-agent has.")],
    archive: ArchiveOption = Path(),
    as_json: JsonFlag = False,
) -> None:
    """Vouch for a run in the archive: sign an in-toto statement about it with your SSH key."""
    statement = publishing.attest(run, archive_at(archive), key)
    if as_json:
        print_json({"statement": str(statement), "signature": str(signature_of(statement))})
    else:
        print(f"Signed: {statement}")
