"""Runs a submission in a worker, within the board's time limits."""

import time
from collections.abc import Callable, Iterator

from kernelproof.errors import CannotCheck, InputError
from kernelproof.judge.failed import Failed
from kernelproof.judge.guards.plain_source import require_plain
from kernelproof.judge.host.conditions import Monitor
from kernelproof.judge.host.process import WorkerFailed, WorkerProcess, start_worker
from kernelproof.judge.host.submission import Submission
from kernelproof.judge.host.verdict import Verdict
from kernelproof.judge.messages import (
    TIMING_THE_PEER,
    Event,
    Finished,
    Interpreted,
    Job,
    Missing,
    Raised,
    Ready,
    Stage,
    Tested,
    Timed,
    Timing,
    Unusable,
    Used,
)
from kernelproof.judge.plan import Options, Plan
from kernelproof.solution.sources import MANIFEST

SETUP_LIMIT_S = 1800  # on a fresh machine Marlin alone compiles for seven minutes
PREPARE_LIMIT_S = 300

Progress = Callable[[str, int, int], None]  # the stage, cases finished, cases in all


def _next_event(worker: WorkerProcess, stage: str, limits: dict[str, tuple[float, float]]) -> Event:
    limit, (deadline, seconds) = min(limits.items(), key=lambda item: item[1])
    try:
        return worker.next_event(deadline)
    except TimeoutError:
        raise Failed("timeout", stage, f"{limit} took more than {seconds:g} s") from None
    except WorkerFailed as failure:
        raise Failed(failure.kind, stage, str(failure)) from None
    except KeyboardInterrupt:
        raise Failed("interrupted", stage, "stopped by the user") from None


def _missing_import(package: str, submission: Submission) -> str:
    if not submission.solution.manifest and (submission.path.parent / f"{package}.py").is_file():
        return f"it imports {package}.py, but a file is judged alone; put both in a folder with a {MANIFEST}"
    return f"it imports `{package}`, which is not installed"


def events_of(worker: WorkerProcess, submission: Submission, limit_s: float) -> Iterator[Event]:
    """The worker's events until it has finished. Any other end is raised as a named failure."""
    stage = Stage(name="start-up", party="judge")
    is_hurried = submission.board.origin and limit_s < submission.board.time_limit_s  # a stranger's board may hang too
    setup_s = limit_s if is_hurried else float(SETUP_LIMIT_S)
    limits = {"set-up": (time.monotonic() + setup_s, setup_s)}
    while True:
        where = f"{stage.name}, in the {stage.role} solution" if stage.role else stage.name
        whose = f"{submission.path}: " + (f"the {stage.role} solution: " if stage.role else "")
        match event := _next_event(worker, where, limits):
            case Finished():
                return
            case Unusable(message=message):
                raise InputError(whose + message if stage.party == "submission" else message)
            case Missing(package=package):
                raise CannotCheck(f"{whose}cannot be checked here: {_missing_import(package, submission)}")
            case Raised(kind=kind, message=message, rule=rule):
                raise Failed("baseline" if stage.party == "baseline" else kind, where, message, rule)
            case Stage(party="submission"):
                limits = {"the run": limits.get("the run", (time.monotonic() + limit_s, limit_s))}
                if event.name == "prepare":
                    limits["prepare"] = (time.monotonic() + PREPARE_LIMIT_S, PREPARE_LIMIT_S)
        stage = event if isinstance(event, Stage) else stage
        yield event


def _follow(events: Iterator[Event], verdict: Verdict, monitor: Monitor, progress: Progress) -> None:
    for event in events:
        match event:
            case Stage(name=name):
                progress(name, len(verdict.finished), len(verdict.plan.cases))
            case Ready():
                verdict.ready = event
            case Timing(processes=processes) if verdict.ready:
                monitor.start(verdict.ready.machine.gpu_uuid, processes)
            case Used():
                verdict.add_usage(event)
            case Interpreted():
                verdict.drop_times()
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


class Supervision:
    def __init__(self, submission: Submission, options: Options, cases: Plan, progress: Progress) -> None:
        self.submission, self.options, self.progress = submission, options, progress
        self.verdict = Verdict(submission.board, cases)
        self.output = bytearray()  # the end of what the workers printed

    def run(self, job: Job, monitor: Monitor) -> None:
        require_plain(self.submission.solution)
        with start_worker(job) as worker:
            self.output = worker.output
            _follow(events_of(worker, self.submission, job.time_limit_s), self.verdict, monitor, self.progress)

    def time_peer(self, job: Job) -> list[str]:
        with start_worker(job.model_copy(update={"task": TIMING_THE_PEER}), self.options.peer_path) as worker:
            notices = _follow_peer(events_of(worker, self.submission, job.time_limit_s), self.verdict, self.progress)
        self.output += worker.output
        return notices
