"""The `survey` command."""

import time
from pathlib import Path
from typing import Annotated

import typer

from kernelproof.cli.options import DEFAULT_OUT, ArchiveOption, JsonFlag, SeedOption, archive_at
from kernelproof.cli.output import finish, print_json, print_lines, print_note, print_table
from kernelproof.cli.progress import EVERY_S
from kernelproof.cli.runs import INTERRUPTED_STATUS
from kernelproof.judge.audits.integration import Kept
from kernelproof.judge.audits.survey.audit import PATIENCE_S, Request, request_for, survey_library
from kernelproof.judge.audits.survey.crew import Progress
from kernelproof.judge.messages import fresh_seed
from kernelproof.records.survey import Survey
from kernelproof.report.survey import case_table, summary_table, untimed_table
from kernelproof.rules.survey import describe_survey

WORST_SHOWN = 25


def _list(request: Request, as_json: bool) -> None:
    cases = [(subject, load) for subject in request.subjects for load in subject.loads]
    if as_json:
        named = [{"operator": subject.operator, "name": subject.name_of(load)} for subject, load in cases]
        print_json({"seed": request.seed, "cases": named})
    else:
        print_lines(*(subject.label_of(load) for subject, load in cases))
        print_note(f"{len(cases)} cases with --seed {request.seed}")


def _progress_notes() -> Progress:
    started_at = time.monotonic()
    shown_at: dict[str, float] = {}

    def show(stage: str, done: int, total: int) -> None:
        if stage not in shown_at or time.monotonic() > shown_at[stage] + EVERY_S:
            shown_at[stage] = time.monotonic()
            print_note(f"survey: {stage}, with {done} of {total} cases done after {shown_at[stage] - started_at:.0f} s")

    return show


def _show(record: Survey, kept: Kept) -> None:
    tables = (case_table(record, most=WORST_SHOWN), 3), (summary_table(record), 2), (untimed_table(record), 5)
    for table, text_columns in tables:
        if table.rows:
            print_table(table, text_columns)
            print_lines("")
    print_lines(f"{describe_survey(record)}; --seed {record.seed}", kept.whereabouts)


def survey(
    case: Annotated[list[str] | None, typer.Option(help='Only cases with these words, such as "Linear tp8".')] = None,
    quick: Annotated[bool, typer.Option("--quick", help="One light case of each kind.")] = False,
    without: Annotated[
        list[str] | None, typer.Option(help='Leave out a peer, or a peer in cases with words: "Marlin mxfp4".')
    ] = None,
    only_list: Annotated[bool, typer.Option("--list", help="Show the cases. This needs no GPU.")] = False,
    seed: SeedOption = None,
    patience: Annotated[int, typer.Option(min=1, help="Seconds for one side of a case to compile.")] = PATIENCE_S,
    archive: ArchiveOption = Path(),
    out: Annotated[Path, typer.Option(help="The folder for the record and the logs.")] = DEFAULT_OUT,
    as_json: JsonFlag = False,
) -> None:
    """Time the library at real models' sizes beside its floors and the installed peers, worst gaps first."""
    request = request_for(fresh_seed(seed), case or [], quick, without or [], patience)
    if only_list:
        return _list(request, as_json)
    record, kept = survey_library(request, archive_at(archive), out, _progress_notes())
    if as_json:
        print_json(record.model_dump(mode="json") | {"record": str(kept.path), "not_stored": kept.not_stored})
    else:
        _show(record, kept)
    if record.coverage == "partial":
        raise typer.Exit(INTERRUPTED_STATUS)
    finish(all(own.kind == "refused" for own in record.failures))
