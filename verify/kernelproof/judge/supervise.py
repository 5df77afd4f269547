"""Runs a submission in a worker, within the board's time limits, and writes up the run."""

import collections
import contextlib
import importlib.util
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from kernelproof.archive.files import content_digest, embed, read_text, sha256
from kernelproof.archive.records import FORMAT_VERSION, Failure, Run, Summary
from kernelproof.archive.submission import Submission
from kernelproof.errors import InputError
from kernelproof.judge.messages import Event, Finished, Job, Raised, Ready, Stage, Tested, Timed, Unusable, derive_seed
from kernelproof.judge.plan import Options, Plan, plan
from kernelproof.judge.process import LOG, WorkerDied, WorkerProcess, start_worker
from kernelproof.judge.verdict import Failed, Verdict

SETUP_LIMIT_S = 1800  # on a fresh machine Marlin alone compiles for seven minutes
PREPARE_LIMIT_S = 300
KEPT_OUTPUT_BYTES = 1 << 20

Progress = Callable[[str, int, int], None]  # the stage, cases finished, cases in all


@dataclass(frozen=True)
class Judgement:
    run: Run
    notices: list[str]
    output: str  # the end of what the worker printed


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _judge_digest() -> str:
    """Of the code that draws the inputs, checks, times and scores."""
    package = Path(__file__).parents[1]
    files = sorted(path for part in ("judge", "problems", "scoring") for path in (package / part).rglob("*.py"))
    return content_digest({path.relative_to(package).as_posix(): read_text(path) for path in files})


def events_of(worker: WorkerProcess, submission: Submission, limit_s: float) -> Iterator[Event]:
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
        except KeyboardInterrupt:
            raise Failed("interrupted", stage.name, "stopped by the user") from None
        match event:
            case Finished():
                return
            case Unusable(message=message):
                raise InputError(f"{submission.path}: {message}" if stage.party == "submission" else message)
            case Raised(kind=kind, message=message):
                raise Failed("baseline" if stage.party == "baseline" else kind, stage.name, message)
            case Stage(party="submission"):
                limits = {"the run": limits.get("the run", (time.monotonic() + limit_s, limit_s))}
                if event.name == "prepare":
                    limits["prepare"] = (time.monotonic() + PREPARE_LIMIT_S, PREPARE_LIMIT_S)
        stage = event if isinstance(event, Stage) else stage
        yield event


def _follow(events: Iterator[Event], verdict: Verdict, progress: Progress) -> None:
    total = len(verdict.plan.tests) + len(verdict.plan.scored)
    for event in events:
        match event:
            case Stage(name=name):
                progress(name, len(verdict.tests) + len(verdict.benchmarks), total)
            case Ready():
                verdict.ready = event
            case Tested(test=test):
                verdict.add_test(test)
            case Timed():
                verdict.add_timing(event)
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


def _rehearse(job: Job, folder: Path, submission: Submission, limit_s: float) -> None:
    """A second worker compiles the submission's Triton kernels while the first builds the baseline.

    It has ended before anything is checked or timed. What goes wrong in it is left for the first to report.
    """
    (own_folder := folder / "rehearsal").mkdir()
    with (
        start_worker(job.model_copy(update={"task": "rehearse"}), own_folder) as worker,
        contextlib.suppress(InputError),
    ):
        try:
            collections.deque(events_of(worker, submission, limit_s), maxlen=0)
        except Failed as failed:
            if failed.failure.kind == "interrupted":
                raise


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - KEPT_OUTPUT_BYTES))
        return file.read().decode(errors="replace")


@contextlib.contextmanager
def prepared_job(submission: Submission, cases: Plan, seed: int) -> Iterator[tuple[Job, Path]]:
    """And a folder for its workers."""
    if importlib.util.find_spec("torch") is None:
        raise InputError('judging needs torch and Triton: run `pip install ".[kernels]"` in the kernelproof checkout')
    with tempfile.TemporaryDirectory(prefix="kernelproof-") as name:
        board, judged = submission.board, Path(name) / "submission.py"
        judged.write_bytes(submission.source)  # a copy, so that the recorded bytes are the ones that run
        yield (
            Job(problem=board.problem, entry_points=board.entry_points, submission=judged, seed=seed, **vars(cases)),
            Path(name),
        )


def judge(submission: Submission, options: Options, progress: Progress = lambda *_: None) -> Judgement:
    board, submitted_at = submission.board, _now()
    seed = secrets.randbits(48) if options.seed is None else options.seed
    verdict = Verdict(board, plan(board, options))
    limit_s = min(options.time_limit_s or board.time_limit_s, board.time_limit_s)
    failure: Failure | None = None
    notices: list[str] = []

    with prepared_job(submission, verdict.plan, seed) as (job, folder):
        job.needs_baseline = options.needs_baseline
        try:
            with start_worker(job, folder) as worker:
                if not options.on_cpu and b"triton" in submission.source:
                    progress("compiling", 0, len(job.tests) + len(job.scored))
                    _rehearse(job, folder, submission, limit_s)
                worker.go_ahead()
                _follow(events_of(worker, submission, limit_s), verdict, progress)
        except Failed as failed:
            failure = failed.failure
        if options.peer_path and verdict.benchmarks and not failure:
            with start_worker(job.model_copy(update={"task": "time the peer"}), folder, options.peer_path) as worker:
                notices += _follow_peer(events_of(worker, submission, limit_s), verdict, progress)
        output = _tail(folder / LOG)

    ready, bootstrap_seed = verdict.ready, derive_seed(seed, "bootstrap") % 2**32
    run = Run(
        format_version=FORMAT_VERSION,
        problem=board.name,
        mode=verdict.plan.mode,
        submission_sha256=sha256(submission.source),
        judge_digest=_judge_digest(),
        submitted_at=submitted_at,
        finished_at=_now(),
        seed=seed,
        bootstrap_seed=bootstrap_seed,
        setup=ready.setup if ready else {},
        machine=ready.machine if ready else None,
        baseline=ready.rival if ready else None,
        summary=Summary(passed=False) if failure else verdict.summary(bootstrap_seed),
        failure=failure,
        tests=verdict.tests,
        benchmarks=verdict.benchmarks,
        judged=embed(submission.source),
    )
    return Judgement(run, ([ready.notice] if ready and ready.notice else []) + notices, output)
