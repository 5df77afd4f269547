"""The `judge` command, and the judging that `verify --rerun` shares with it."""

import enum
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelproof.boards.registry import BOARDS
from kernelproof.cli.batch import judge_batch
from kernelproof.cli.output import (
    JsonFlag,
    can_write_file,
    can_write_in,
    finish,
    print_json,
    print_lines,
    print_note,
    print_table,
)
from kernelproof.cli.runs import run_report, save_run, stop_if_interrupted, verdict_line
from kernelproof.errors import InputError
from kernelproof.judge.host import supervise
from kernelproof.judge.host.submission import Submission, read_submission
from kernelproof.judge.plan import Options, plan
from kernelproof.records.run import Run
from kernelproof.report.tables import borrowing_summary, case_table, peer_summary

RUNS = Path("runs")
BASELINE_BUILD_NOTE = " (SGLang compiles for about ten minutes the first time)"
CaseOption = Annotated[list[str] | None, typer.Option(help='Only cases with these words, such as "decode 16".')]
SeedOption = Annotated[int | None, typer.Option(min=0, max=2**48, help="Repeat an earlier run's inputs.")]


class Device(enum.StrEnum):
    cuda = "cuda"
    cpu = "cpu"


def require_writable(out: Path) -> None:
    """Asked before a run, whose minutes would otherwise be lost."""
    if not (can_write_file(out) if out.suffix == ".json" else can_write_in(out)):
        raise InputError(f"{out}: cannot write a run there")


def run_and_show(submission: Submission, options: Options, out: Path, quiet: bool) -> tuple[Run, Path]:
    from rich.console import Console  # here, so that an audit does not pay for the import
    from rich.progress import Progress, TimeElapsedColumn

    console, is_sglang = Console(stderr=True), submission.board.name in BOARDS and not options.on_cpu
    columns = *Progress.get_default_columns()[:2], TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(submission.board.name, total=None)

        def show(stage: str, done: int, total: int) -> None:
            note = BASELINE_BUILD_NOTE if stage == "building the baseline" and is_sglang else ""
            bar.update(task, description=f"{submission.board.name}: {stage}{note}", completed=done, total=total)
            if note and not console.is_terminal:
                print_note(f"{submission.board.name}: {stage}{note}")

        judgement = supervise.judge(submission, options, show)
    run, path = judgement.run, save_run(judgement, out)
    for notice in judgement.notices:
        print_note(notice)
    if not quiet:
        if run.benchmarks:
            print_table(case_table(run))
        lines = (
            peer_summary(run),
            borrowing_summary(run),
            f"{submission.path}: {verdict_line(run)}",
            f"The run is in {path}",
        )
        print_lines(*filter(None, lines), "")
    stop_if_interrupted(run.failure)
    return run, path


def judge(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Submissions, or folders of them.")],
    out: Annotated[Path, typer.Option(help="A folder for the runs or, for one submission, a .json file.")] = RUNS,
    quick: Annotated[bool, typer.Option("--quick", help="Ten repetitions of the lightest and heaviest loads.")] = False,
    case: CaseOption = None,
    device: Annotated[Device, typer.Option(help="cpu checks a scaled-down problem and gives no score.")] = Device.cuda,
    seed: SeedOption = None,
    time_limit: Annotated[float | None, typer.Option(min=1, help="Seconds, if less than the board allows.")] = None,
    peer: Annotated[
        Path | None, typer.Option(help="Also time the SGLang 1.0.1 that is installed in this folder.")
    ] = None,
    as_json: JsonFlag = False,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Judge on this Ray cluster's GPUs.")] = None,
) -> None:
    """Check and time submissions. This runs their code with your rights."""
    if peer and not peer.is_dir():
        raise InputError(f"{peer}: no such folder; `make peer` installs the peer")
    require_writable(out)
    options = Options(quick, tuple(case or ()), device == Device.cpu, seed, time_limit, peer)
    if ray or any(file.is_dir() for file in files):
        return judge_batch(files, options, out, ray, as_json)
    submissions = [read_submission(file) for file in files]
    if out.suffix == ".json" and len(files) > 1:
        raise InputError(f"{out}: one file cannot hold {len(files)} runs; give --out a folder")
    for submission in submissions:
        plan(submission.board, options)  # a mistyped case is refused before anything runs

    reports: list[dict[str, Any]] = []
    for submission in submissions:
        run, path = run_and_show(submission, options, out, quiet=as_json)
        reports.append(run_report(submission.path, path, run))
    passed = all(report["summary"]["passed"] for report in reports)
    if as_json:
        print_json({"passed": passed, "runs": reports})
    finish(passed)
