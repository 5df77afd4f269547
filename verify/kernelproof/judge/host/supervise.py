"""Runs a submission in a worker, within the board's time limits, and writes up the run."""

import contextlib
import importlib.util
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from kernelproof.archive import ledger
from kernelproof.archive.layout import CHECKSUMS, COVERED_FOLDERS, PACKAGE
from kernelproof.boards.board import Board
from kernelproof.errors import InputError
from kernelproof.judge.failed import Failed
from kernelproof.judge.guards.clock import Stopwatch, require_unslowed
from kernelproof.judge.guards.plain_source import encoded_line
from kernelproof.judge.guards.violation import Violation
from kernelproof.judge.host.conditions import Monitor, monitoring
from kernelproof.judge.host.process import OutputFlood, WorkerDied, WorkerProcess, start_worker
from kernelproof.judge.host.submission import Submission
from kernelproof.judge.host.verdict import Verdict
from kernelproof.judge.messages import (
    REHEARSING,
    TIMING_THE_PEER,
    Event,
    Finished,
    Imported,
    Job,
    Lap,
    Raised,
    Ready,
    Shared,
    Stage,
    Tested,
    Timed,
    Unusable,
    derive_seed,
    fresh_seed,
)
from kernelproof.judge.plan import Options, Plan, plan
from kernelproof.records.base import FORMAT_VERSION, Failure
from kernelproof.records.files import content_digest, embed, read_text, sha256
from kernelproof.records.run import Run, Summary
from kernelproof.rules.validity import disturbances
from kernelproof.solution.equivalence import ast_digest

SETUP_LIMIT_S = 1800  # on a fresh machine Marlin alone compiles for seven minutes
PREPARE_LIMIT_S = 300
REHEARSAL_SHARE = 0.5  # of the time limit, at most

Progress = Callable[[str, int, int], None]  # the stage, cases finished, cases in all


@dataclass(frozen=True)
class Judgement:
    run: Run
    notices: list[str]
    output: str  # the end of what the worker printed


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def code_folders(board: Board) -> list[Path]:
    """Of the code that draws the inputs, checks, times and scores. A plug-in's lies beside its starter."""
    own = board.starter.resolve().parent
    return [PACKAGE / part for part in ("judge", "boards", "rules")] + [own] * (not own.is_relative_to(PACKAGE))


def judge_digest(board: Board) -> str:
    files = ((folder, path) for folder in code_folders(board) for path in folder.rglob("*.py"))
    return content_digest({path.relative_to(folder.parent).as_posix(): read_text(path) for folder, path in files})


def events_of(worker: WorkerProcess, submission: Submission, limit_s: float, spent_s: float = 0) -> Iterator[Event]:
    """The worker's events until it has finished. Any other end is raised as a named failure."""
    stage = Stage(name="start-up", party="judge")
    limits = {"set-up": (time.monotonic() + SETUP_LIMIT_S, float(SETUP_LIMIT_S))}
    while True:
        limit, (deadline, seconds) = min(limits.items(), key=lambda item: item[1])
        try:
            event = worker.next_event(deadline)
        except TimeoutError:
            raise Failed("timeout", stage.name, f"{limit} took more than {seconds:g} s") from None
        except WorkerDied as death:
            raise Failed("crash", stage.name, str(death)) from None
        except OutputFlood as flood:
            raise Failed("flood", stage.name, str(flood)) from None
        except Violation as violation:
            raise Failed.invalid(violation.rule, stage.name, str(violation)) from None
        except KeyboardInterrupt:
            raise Failed("interrupted", stage.name, "stopped by the user") from None
        match event:
            case Finished():
                return
            case Unusable(message=message):
                raise InputError(f"{submission.path}: {message}" if stage.party == "submission" else message)
            case Raised(kind=kind, message=message, rule=rule):
                raise Failed("baseline" if stage.party == "baseline" else kind, stage.name, message, rule)
            case Stage(party="submission"):
                limits = {"the run": limits.get("the run", (time.monotonic() + limit_s - spent_s, limit_s))}
                if event.name == "prepare":
                    limits["prepare"] = (time.monotonic() + PREPARE_LIMIT_S, PREPARE_LIMIT_S)
        stage = event if isinstance(event, Stage) else stage
        yield event


def _follow(events: Iterator[Event], verdict: Verdict, monitor: Monitor, progress: Progress) -> None:
    stopwatch = Stopwatch(time.monotonic_ns())
    for event in events:
        match event:
            case Stage(name=name):
                progress(name, len(verdict.finished), len(verdict.plan.cases))
                if verdict.ready and any(case.name == name for case in verdict.plan.scored):
                    monitor.start(verdict.ready.machine.gpu_uuid)
            case Ready():
                verdict.ready = event
            case Shared(modules=modules):
                verdict.shared_modules += modules
            case Imported(file=file):
                verdict.outside_imports.append(Path(file))
            case Tested(test=test):
                verdict.add_test(test)
            case Lap():
                stopwatch.lap(event, time.monotonic_ns())
            case Timed():
                verdict.add_timing(event)
                # Beside another process the times are merely disturbed, which is not the submission's fault.
                if not (monitor.conditions and monitor.conditions.other_processes):
                    stopwatch.require_agreement(event, time.monotonic_ns())
                    require_unslowed(event)
    verdict.require_complete()


def _follow_peer(events: Iterator[Event], verdict: Verdict, progress: Progress) -> list[str]:
    """A peer does not enter the verdict, so whatever goes wrong with it is only a notice."""
    name, timed = "", 0
    try:
        for event in events:
            match event:
                case Stage():
                    progress(event.name, timed, len(verdict.plan.scored))
                case Ready(rival=rival) if rival:
                    name = f"{rival.name} {rival.version}"
                case Timed():
                    verdict.add_peer_timing(name, event)
                    timed += 1
    except Failed as failed:
        return [f"The peer was not fully timed: {failed.failure}."]
    except InputError as error:
        return [f"The peer was not timed: {error}."]
    return []


def _rehearse(job: Job, submission: Submission, limit_s: float) -> float:
    """A second worker compiles the submission's Triton kernels while the first builds the baseline.

    It has ended before anything is checked or timed. A fault in it is left for the first to report, unless it is a
    broken rule. Gives the seconds that the submission had.
    """
    started = None
    with start_worker(job.model_copy(update={"task": REHEARSING})) as worker, contextlib.suppress(InputError):
        try:
            for event in events_of(worker, submission, REHEARSAL_SHARE * limit_s):
                if not started and isinstance(event, Stage) and event.party == "submission":
                    started = time.monotonic()
        except Failed as failed:
            if failed.failure.kind in ("interrupted", "invalid"):
                raise
    return time.monotonic() - started if started else 0


@contextlib.contextmanager
def prepared_job(submission: Submission, cases: Plan, seed: int, archive: Path = Path()) -> Iterator[Job]:
    if importlib.util.find_spec("torch") is None:
        raise InputError('judging needs torch and Triton: run `pip install ".[kernels]"` in the kernelproof checkout')
    board = submission.board
    private = [PACKAGE, *code_folders(board), ledger.ledger_path()]
    if (archive / CHECKSUMS).exists():
        private += [archive / name for name in (CHECKSUMS, *COVERED_FOLDERS)]
    with tempfile.TemporaryDirectory(prefix="kernelproof-") as folder:
        judged = Path(folder) / "submission.py"
        judged.write_bytes(submission.source)  # a copy, so that the recorded bytes are the ones that run
        yield Job(
            **vars(cases),
            **{
                name: getattr(board, name)
                for name in ("problem", "entry_points", "baseline_modules", "shared_modules", "compute_capability")
            },
            board=board.name,
            submission=judged,
            sources=[judged],
            private_paths=private,
            seed=seed,
        )


class _Supervision:
    def __init__(self, submission: Submission, options: Options, cases: Plan, progress: Progress) -> None:
        self.submission, self.options, self.progress = submission, options, progress
        self.verdict = Verdict(submission.board, cases)
        self.limit_s = min(options.time_limit_s or submission.board.time_limit_s, submission.board.time_limit_s)
        self.output = bytearray()  # the end of what the workers printed

    def run(self, job: Job, monitor: Monitor) -> None:
        if line := encoded_line(self.submission.source):
            raise Failed.invalid("plain source", "the file", f"line {line} has a long literal that is no plain text")
        with start_worker(job) as worker:
            self.output, spent_s = worker.output, 0.0
            if not self.options.on_cpu and b"triton" in self.submission.source:
                self.progress("compiling", 0, len(self.verdict.plan.cases))
                spent_s = _rehearse(job, self.submission, self.limit_s)
            worker.go_ahead()
            _follow(events_of(worker, self.submission, self.limit_s, spent_s), self.verdict, monitor, self.progress)

    def time_peer(self, job: Job) -> list[str]:
        with start_worker(job.model_copy(update={"task": TIMING_THE_PEER}), self.options.peer_path) as worker:
            notices = _follow_peer(events_of(worker, self.submission, self.limit_s), self.verdict, self.progress)
        self.output += worker.output
        return notices


def with_ledger(judgement: Judgement, submission: Submission) -> Judgement:
    """Notes a full run in this machine's ledger, and gives it the attempts that were there."""
    run = judgement.run
    if run.mode != "full":
        return judgement
    try:
        known = [*(run.earlier_attempts or []), *ledger.note(ledger.attempt_of(run, ast_digest(submission.source)))]
    except (OSError, InputError) as error:
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) else error
        notice = f"The run is in no ledger: {cause}. KERNELPROOF_LEDGER can name another."
        return replace(judgement, notices=[*judgement.notices, notice])
    earlier = [attempt for place, attempt in enumerate(known) if attempt not in known[:place]]
    return replace(judgement, run=run.model_copy(update={"earlier_attempts": earlier}))


def judge(
    submission: Submission, options: Options, progress: Progress = lambda *_: None, cases: Plan | None = None
) -> Judgement:
    """`cases` takes the place of those that the options choose."""
    board, submitted_at, seed = submission.board, now(), fresh_seed(options.seed)
    supervision = _Supervision(submission, options, cases or plan(board, options, seed), progress)
    verdict, digest = supervision.verdict, judge_digest(board)
    failure: Failure | None = None
    notices: list[str] = []
    if verdict.plan.mode == "full":
        ledger.require_readable()

    with prepared_job(submission, verdict.plan, seed, options.archive) as job:
        job.needs_baseline, job.gpu = options.needs_baseline, options.gpu
        try:
            with monitoring() as monitor:
                supervision.run(job, monitor)
        except Failed as failed:
            failure = failed.failure
        if options.peer_path and verdict.benchmarks and not failure:
            notices += supervision.time_peer(job)
    if judge_digest(board) != digest:
        failure = Failed.invalid("code digest", "the run", "the judge's or the problem's code changed").failure

    ready, bootstrap_seed = verdict.ready, derive_seed(seed, "bootstrap") % 2**32
    run = Run(
        format_version=FORMAT_VERSION,
        problem=board.name,
        mode=verdict.plan.mode,
        submission_sha256=sha256(submission.source),
        judge_digest=digest,
        submitted_at=submitted_at,
        finished_at=now(),
        seed=seed,
        bootstrap_seed=bootstrap_seed,
        setup=ready.setup if ready else {},
        machine=ready.machine if ready else None,
        baseline=ready.rival if ready else None,
        notice=ready.notice if ready else None,
        summary=Summary(passed=False) if failure else verdict.summary(bootstrap_seed),
        failure=failure,
        tests=verdict.tests,
        hidden=verdict.hidden,
        probes=verdict.probes,
        benchmarks=verdict.benchmarks,
        baseline_modules_used=sorted(verdict.shared_modules),
        conditions=monitor.conditions,
        judged=embed(submission.source),
    )
    notices = [run.notice, *notices] if run.notice else notices
    notices += [f"The run was disturbed: {cause}." for cause in disturbances(run.conditions, run.benchmarks)]
    return with_ledger(Judgement(run, notices, supervision.output.decode(errors="replace")), submission)
