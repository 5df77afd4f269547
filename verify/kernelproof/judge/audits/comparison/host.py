"""Scores one solution against another as a protocol scores it against the baseline."""

from dataclasses import dataclass, field

from kernelproof.errors import InputError
from kernelproof.judge.failed import Failed
from kernelproof.judge.guards.plain_source import require_plain
from kernelproof.judge.host.job import prepared_job
from kernelproof.judge.host.process import start_worker
from kernelproof.judge.host.submission import Submission
from kernelproof.judge.host.supervision import Progress, events_of
from kernelproof.judge.host.verdict import require_right
from kernelproof.judge.messages import Job, Ready, Stage, Timed, derive_seed, fresh_seed
from kernelproof.judge.plan import Options, Plan, plan
from kernelproof.records.base import Failure, Machine
from kernelproof.records.timings import Samples
from kernelproof.rules.protocols.protocol import Protocol, Score
from kernelproof.rules.protocols.table import present_protocol

TASK = "kernelproof.judge.audits.comparison.worker:time_both"


@dataclass
class Comparison:
    protocol: Protocol
    seed: int
    machine: Machine | None = None
    cases: dict[str, Samples] = field(default_factory=dict)  # in which the old solution is the baseline
    failure: Failure | None = None

    def score(self, *names: str) -> Score:
        return self.protocol.score([self.cases[name] for name in names], derive_seed(self.seed, "bootstrap") % 2**32)


def _timed_cases(new: Submission, old: Submission, options: Options) -> Plan:
    if new.board.name != old.board.name:
        raise InputError(f"{new.path} solves {new.board.name}, but {old.path} solves {old.board.name}")
    chosen = plan(new.board, options)
    if chosen.mode == "cpu":
        raise InputError(f"{new.board.name} is not timed on a CPU, so there is nothing to compare")
    if not chosen.scored:
        names = ", ".join(case.name for case in new.board.cases(options.on_cpu).scored)
        raise InputError(f"only scored cases can be compared: {names}")
    return Plan(chosen.mode, scored=chosen.scored, on_cpu=chosen.on_cpu)


def _follow(job: Job, new: Submission, found: Comparison, progress: Progress) -> None:
    with start_worker(job) as worker:
        for event in events_of(worker, new, job.time_limit_s):
            match event:
                case Stage(name=name):
                    progress(name, len(found.cases), len(job.scored))
                case Ready(machine=machine):
                    found.machine = machine
                case Timed(name=name):
                    require_right(f"{name}, in the new solution", event.checks, [])
                    require_right(f"{name}, in the old solution", event.rival_checks, [])
                    case = next(case for case in job.scored if case.name == name)
                    times = event.rival_runs_ns, event.runs_ns, event.overhead.overhead_ns
                    found.cases[name] = Samples(str(case.load), case.weight, *times)


def compare(new: Submission, old: Submission, options: Options, progress: Progress) -> Comparison:
    board, cases = new.board, _timed_cases(new, old, options)
    found = Comparison(present_protocol(board), fresh_seed(options.seed))
    with prepared_job(board, [new, old], cases, found.seed, options) as job:
        try:
            require_plain(new.solution)
            require_plain(old.solution)
            _follow(job.model_copy(update={"task": TASK}), new, found, progress)
        except Failed as failed:
            found.failure = failed.failure
    return found
