"""Runs a submission in a worker, within the board's time limits."""

import contextlib
import importlib.util
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from kernelproof import PACKAGE
from kernelproof.archive import ledger
from kernelproof.archive.layout import CHECKSUMS, COVERED_FOLDERS
from kernelproof.errors import InputError
from kernelproof.judge.failed import Failed
from kernelproof.judge.guards.clock import Stopwatch, require_unslowed
from kernelproof.judge.guards.plain_source import require_plain
from kernelproof.judge.guards.violation import Violation
from kernelproof.judge.host.conditions import Monitor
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
)
from kernelproof.judge.plan import Options, Plan

SETUP_LIMIT_S = 1800  # on a fresh machine Marlin alone compiles for seven minutes
PREPARE_LIMIT_S = 300
FROM_THE_BOARD = (
    "problem",
    "package",
    "protocol",
    "entry_points",
    "baseline_modules",
    "shared_modules",
    "compute_capability",
)
REHEARSAL_SHARE = 0.5  # of the time limit, at most

Progress = Callable[[str, int, int], None]  # the stage, cases finished, cases in all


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
            case Imported():
                verdict.outside_imports[event.file] = event.sha256
            case Tested(test=test):
                verdict.add_test(test)
            case Lap():
                stopwatch.lap(event, time.monotonic_ns())
            case Timed():
                verdict.add_timing(event)
                # Beside another process the times are merely disturbed, which is not the submission's fault.
                if not (monitor.conditions and monitor.conditions.other_processes):
                    stopwatch.require_agreement(event, time.monotonic_ns())
                    require_unslowed(event, verdict.contest)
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


def rehearse(job: Job, submission: Submission, limit_s: float, progress: Progress) -> float:
    """A second worker compiles the submission's Triton kernels while the first builds the baseline.

    It has ended before anything is checked or timed. A fault in it is left for the first to report, unless it is a
    broken rule. Gives the seconds that the submission had.
    """
    if job.on_cpu or not any(b"triton" in source for source in submission.solution.modules.values()):
        return 0
    progress("compiling", 0, len(job.tests + job.hidden + job.probes + job.scored))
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
    board, solution = submission.board, submission.solution
    private = [PACKAGE, board.starter.resolve().parent, ledger.ledger_path()]
    if (archive / CHECKSUMS).exists():
        private += [archive / name for name in (CHECKSUMS, *COVERED_FOLDERS)]
    with tempfile.TemporaryDirectory(prefix="kernelproof-") as folder:
        sources = [Path(folder, name) for name in solution.files]
        for path, content in zip(sources, solution.files.values(), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)  # a copy, so that the recorded bytes are the ones that run
        yield Job(
            **vars(cases),
            **{name: getattr(board, name) for name in FROM_THE_BOARD},
            board=board.name,
            submission=Path(folder, solution.entry),
            sources=sources,
            import_paths=solution.import_paths(Path(folder)),
            private_paths=private,
            seed=seed,
        )


class Supervision:
    def __init__(self, submission: Submission, options: Options, cases: Plan, progress: Progress) -> None:
        self.submission, self.options, self.progress = submission, options, progress
        self.verdict = Verdict(submission.board, cases)
        self.limit_s = min(options.time_limit_s or submission.board.time_limit_s, submission.board.time_limit_s)
        self.output = bytearray()  # the end of what the workers printed

    def run(self, job: Job, monitor: Monitor) -> None:
        require_plain(self.submission.solution)
        with start_worker(job) as worker:
            self.output = worker.output
            spent_s = rehearse(job, self.submission, self.limit_s, self.progress)
            worker.go_ahead()
            _follow(events_of(worker, self.submission, self.limit_s, spent_s), self.verdict, monitor, self.progress)

    def time_peer(self, job: Job) -> list[str]:
        with start_worker(job.model_copy(update={"task": TIMING_THE_PEER}), self.options.peer_path) as worker:
            notices = _follow_peer(events_of(worker, self.submission, self.limit_s), self.verdict, self.progress)
        self.output += worker.output
        return notices
