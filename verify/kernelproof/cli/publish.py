"""The `publish` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kernelproof.archive import publication
from kernelproof.archive.layout import entry_label
from kernelproof.cli.options import ArchiveOption, JsonFlag, archive_at
from kernelproof.cli.output import print_json, print_lines
from kernelproof.errors import InputError
from kernelproof.records.files import read_json
from kernelproof.records.stored import read_stored
from kernelproof.records.survey import Survey


def publish(
    run: Annotated[Path, typer.Argument(metavar="RUN.json")],
    rerun: Annotated[bool, typer.Option("--rerun", help="Store it as a rerun of the published code.")] = False,
    archive: ArchiveOption = Path(),
    team: Annotated[str | None, typer.Option(help="Default: the solution's, else the archive's own.")] = None,
    baseline_note: Annotated[str | None, typer.Option(help="Why the baseline is off the official one.")] = None,
    as_json: JsonFlag = False,
    answer: Annotated[str | None, typer.Option(help="With --rerun: why this stored rerun does not stand.")] = None,
) -> None:
    """Write a full, passed run, or a full survey, into an archive: all of its files or none."""
    if answer is not None and not rerun:
        raise InputError("--answer answers a rerun, so it needs --rerun")
    if {"coverage", "cases"} <= read_json(run).keys():
        if rerun or team is not None or baseline_note is not None:
            raise InputError(f"{run}: is a survey, which takes no --rerun, --team or --baseline-note")
        path = publication.publish_survey(read_stored(Survey, run), archive_at(archive))
        document, line = {"record": str(path)}, f"The survey is stored in {path}"
    elif rerun:
        if answer is None:
            reproduction = publication.publish_rerun(run, archive_at(archive))
        else:
            reproduction = publication.publish_answer(run, archive_at(archive), answer)
        document = asdict(reproduction)
        stored = "answer" if answer else "rerun"
        label = entry_label(reproduction.board, reproduction.entry)
        line = f"{label}: {stored} stored, {reproduction.outcome}: {reproduction.detail}"
    else:
        entry, result = publication.publish(run, archive_at(archive), team, baseline_note)
        document, line = result.model_dump(mode="json"), f"{entry.label}: published at {result.speedup:.3f}x"
    if as_json:
        print_json(document)
    else:
        print_lines(line)
