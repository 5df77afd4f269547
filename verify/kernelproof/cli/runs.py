"""Showing a run as it goes on, and when it has ended."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import typer

from kernelproof.cli.output import as_text, print_lines, print_note, print_table
from kernelproof.cli.progress import working
from kernelproof.judge.host.judgement import judge
from kernelproof.judge.host.run_files import save_run, verdict_line
from kernelproof.judge.host.submission import Submission
from kernelproof.judge.plan import Options
from kernelproof.records.base import Failure
from kernelproof.records.board import BoardRecord
from kernelproof.records.run import Run
from kernelproof.report.problem_notes import problem_notes
from kernelproof.report.tables import borrowing_summary, case_table, peer_summary
from kernelproof.rules.disturbances import disturbances
from kernelproof.rules.status import run_status

INTERRUPTED_STATUS = 130
BASELINE_BUILD_NOTE = " (SGLang compiles for about ten minutes the first time)"


def stop_if_interrupted(failure: Failure | None) -> None:
    if failure and failure.kind == "interrupted":
        raise typer.Exit(INTERRUPTED_STATUS)


def run_report(file: Path, saved: Path, run: Run) -> dict[str, Any]:
    shown = run.model_dump(mode="json", include={"problem", "mode", "summary", "failure", "doubts"})
    return {
        "file": str(file),
        "run": str(saved),
        **shown,
        "status": run_status(run),
        "verdict": run.verdict,
        "disturbances": list(disturbances(run)),
        "track": run.track and run.track.name,
    }


@contextlib.contextmanager
def progress_bar(submission: Submission, options: Options) -> Iterator[Callable[[str, int, int], None]]:
    from rich.console import Console  # here, so that an audit does not pay for the import
    from rich.markup import escape
    from rich.progress import Progress, TimeElapsedColumn

    console, is_sglang = Console(stderr=True), submission.board.uses_sglang and not options.on_cpu
    columns = *Progress.get_default_columns()[:2], TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task, state = bar.add_task(submission.board.name, total=None), [submission.board.name]

        def show(stage: str, done: int, total: int) -> None:
            note = BASELINE_BUILD_NOTE if stage == "building the baseline" and is_sglang else ""
            description = escape(as_text(f"{submission.board.name}: {stage}{note}"))  # a board names its own cases
            bar.update(task, description=description, completed=done, total=total)
            state[0] = f"{submission.board.name}: {stage}{note}, with {done} of {total} cases done"

        with contextlib.nullcontext() if console.is_terminal else working(lambda: state[0]):
            yield show


def run_and_show(submission: Submission, options: Options, out: Path, quiet: bool) -> tuple[Run, Path]:
    with progress_bar(submission, options) as progress:
        judgement = judge(submission, options, progress)
    run, path = judgement.run, save_run(judgement, out)
    for notice in judgement.notices:
        print_note(notice)
    if not quiet:
        if run.benchmarks:
            print_table(case_table(run))
        lines = (
            " ".join(problem_notes(BoardRecord.model_validate(run.board))),
            peer_summary(run),
            borrowing_summary(run),
            f"{submission.path}: {verdict_line(run)}",
            f"The run is in {path}",
        )
        print_lines(*filter(None, lines), "")
    stop_if_interrupted(run.failure)
    return run, path
