"""The `judge` command."""

import functools
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelproof.archive.outputs import require_writable_run
from kernelproof.cli.head_to_head import show_comparison
from kernelproof.cli.options import DEFAULT_OUT, BoardOption, CaseOption, Device, JsonFlag, NoSandboxFlag, SeedOption
from kernelproof.cli.output import finish, print_json, print_lines, print_note, print_table
from kernelproof.cli.runs import progress_bar, run_and_show, run_report
from kernelproof.errors import InputError
from kernelproof.formats.loaders.table import read_answer, read_problem
from kernelproof.judge.audits.comparison.host import compare
from kernelproof.judge.host.batch import Batch, is_batch, judge_batch
from kernelproof.judge.host.run_files import require_room
from kernelproof.judge.host.submission import Submission, read_submission
from kernelproof.judge.plan import Options, plan
from kernelproof.report.leaderboard import leaderboard, leaderboard_table


def _show_batch(batch: Batch, out: Path, as_json: bool) -> None:
    places = leaderboard({str(file): run for file, run in batch.runs.items()})
    if as_json:
        reports = [run_report(file, batch.files[file], batch.runs[file]) for file in sorted(batch.runs)]
        ranked = list(map(asdict, places))
        print_json({"passed": batch.passed, "runs": reports, "leaderboard": ranked, "not_judged": batch.refused})
    else:
        print_table(leaderboard_table(places), text_columns=7)
        print_lines("", *(f"Not judged: {reason}" for reason in batch.refused), f"The runs are in {out}")
    finish(batch.passed)


def _reader(board: str | None, problem: Path | None, sizes: list[str], sandbox: bool) -> Callable[[Path], Submission]:
    if problem and board:
        raise InputError("--board and --problem each name the problem; give one of them")
    if problem:
        return functools.partial(read_answer, board=read_problem(problem, sizes, sandbox))
    if sizes:
        raise InputError("--set changes a size of a problem, so it needs --problem")
    return functools.partial(read_submission, board_name=board)


def judge(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Files, solutions' folders, or folders of either.")
    ],
    out: Annotated[
        Path, typer.Option(help="A folder for the runs or, for one submission, a .json file.")
    ] = DEFAULT_OUT,
    quick: Annotated[bool, typer.Option("--quick", help="Ten repetitions of the lightest and heaviest loads.")] = False,
    case: CaseOption = None,
    device: Annotated[Device, typer.Option(help="cpu times a board's CPU track, or else only checks.")] = Device.cuda,
    seed: SeedOption = None,
    time_limit: Annotated[float | None, typer.Option(min=1, help="Seconds, if less than the board allows.")] = None,
    peer: Annotated[
        Path | None, typer.Option(help="Also time the board's peer, with this folder first on its path.")
    ] = None,
    as_json: JsonFlag = False,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Judge on this Ray cluster's GPUs.")] = None,
    board: BoardOption = None,
    against: Annotated[
        Path | None, typer.Option(metavar="OLD", help="Time it beside this solution instead of the baseline.")
    ] = None,
    no_sandbox: NoSandboxFlag = False,
    problem: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="The problem: a file with `get_inputs` and `reference`, one of KernelBench, SOL-ExecBench,"
            " FlashInfer-Bench or GPU MODE, or a board's folder.",
        ),
    ] = None,
    sizes: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="Change one of that problem's sizes.")
    ] = None,
    no_peer: Annotated[bool, typer.Option("--no-peer", help="Do not time torch.compile on that problem.")] = False,
) -> None:
    """Check and time submissions, each in a sandbox."""
    if peer and not peer.is_dir():
        raise InputError(f"{peer}: no such folder; `make peer` installs the peer")
    require_writable_run(out)
    if peer and no_peer:
        raise InputError("--peer and --no-peer contradict each other")
    on_cpu, sandbox = device == Device.cpu, not no_sandbox
    options = Options(quick, tuple(case or ()), on_cpu, seed, time_limit, peer, skips_peer=no_peer, sandbox=sandbox)
    read = _reader(board, problem, sizes or [], sandbox)
    if against:
        if files[1:] or peer or ray or out != DEFAULT_OUT:
            raise InputError("--against takes one solution and saves no run, so it goes with no --out, --peer or --ray")
        new, old = read(files[0]), read(against)
        with progress_bar(new, options) as progress:
            found = compare(new, old, options, progress)
        return show_comparison(found, new.board.name, as_json)
    if ray or any(map(is_batch, files)):
        return _show_batch(judge_batch(files, read, options, out, ray, print_note), out, as_json)
    submissions = list(map(read, files))
    require_room(out, submissions)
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
