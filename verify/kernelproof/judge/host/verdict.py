"""Turns a worker's measurements into a verdict."""

import statistics
from dataclasses import dataclass, field

from kernelproof.boards.board import Board, Work
from kernelproof.judge.guards.violation import Rule
from kernelproof.judge.messages import Lap, Ready, Timed
from kernelproof.judge.plan import Plan
from kernelproof.records.base import Check, Failure, FailureKind
from kernelproof.records.run import Benchmark, Peer, Summary, Test
from kernelproof.records.timings import Samples
from kernelproof.rules.scoring import score_case
from kernelproof.rules.validity import floor_fault, summarise

# Replays with a warm cache and no gaps cannot be much slower than one with a cold cache. These allow for the
# host's pace and the pipe's delay.
LAP_FACTOR, LAP_ALLOWANCE_NS, LAP_DELAY_NS = 1.5, 15_000, 1_000_000
SLOWED_FACTOR, SLOWED_ALLOWANCE_NS = 1.25, 3000


class Failed(Exception):
    def __init__(self, kind: FailureKind, stage: str, message: str, rule: str | None = None) -> None:
        self.failure = Failure(kind=kind, stage=stage, message=message, rule=rule)

    @classmethod
    def invalid(cls, rule: Rule, stage: str, message: str) -> "Failed":
        return cls("invalid", stage, message, rule)


@dataclass
class Stopwatch:
    """The parent's own clock, from the moment when the worker may go ahead."""

    started_ns: float
    reported_ns: float = 0
    lap_started_ns: float = 0
    replay_ns: float | None = None  # the least that any lap of this case allows

    def lap(self, lap: Lap, now_ns: float) -> None:
        if lap.replays:
            each = (now_ns - self.lap_started_ns - LAP_DELAY_NS) / lap.replays
            self.replay_ns = each if self.replay_ns is None else min(each, self.replay_ns)
        self.lap_started_ns = now_ns

    def require_agreement(self, timed: Timed, now_ns: float) -> None:
        if self.replay_ns is not None and self.replay_ns > LAP_FACTOR * timed.runs_ns[-1] + LAP_ALLOWANCE_NS:
            message = (
                f"a replay took {self.replay_ns / 1000:.1f} us, and the worker said {timed.runs_ns[-1] / 1000:.1f}"
            )
            raise Failed.invalid("parent's clock", timed.name, message)
        self.replay_ns, self.reported_ns = None, self.reported_ns + sum(timed.runs_ns + timed.rival_runs_ns)
        if self.reported_ns > now_ns - self.started_ns:
            raise Failed.invalid("parent's clock", timed.name, "the samples add up to more time than has passed")


def require_unslowed(timed: Timed) -> None:
    alone, beside = timed.rival_alone_ns, timed.rival_beside_ns
    if alone and beside and beside > SLOWED_FACTOR * alone + SLOWED_ALLOWANCE_NS:
        message = f"the baseline took {beside / 1000:.1f} us beside the submission, and {alone / 1000:.1f} us before it"
        raise Failed.invalid("baseline alone", timed.name, message)


def require_right(case: str, checks: list[Check], baseline_checks: list[Check]) -> None:
    if not checks:
        raise Failed("wrong", case, "the output was not checked")
    sides: list[tuple[FailureKind, list[Check]]] = [("wrong", checks), ("baseline", baseline_checks)]
    for kind, side in sides:
        for check in side:
            if not check.holds:
                raise Failed(kind, case, str(check))


@dataclass
class Verdict:
    """Collects finished cases, and raises `Failed` at the first that does not hold."""

    board: Board
    plan: Plan
    ready: Ready | None = None
    tests: list[Test] = field(default_factory=list)
    hidden: list[Test] = field(default_factory=list)
    probes: list[Test] = field(default_factory=list)
    benchmarks: list[Benchmark] = field(default_factory=list)

    @property
    def finished(self) -> list[Test | Benchmark]:
        return [*self.tests, *self.hidden, *self.probes, *self.benchmarks]

    def add_test(self, test: Test) -> None:
        for planned, finished in zip(self.plan.groups, (self.tests, self.hidden, self.probes), strict=False):
            if any(case.name == test.name for case in planned):
                finished.append(test)
        require_right(test.name, test.checks, test.baseline_checks)

    def add_timing(self, timed: Timed) -> None:
        require_right(timed.name, timed.checks, timed.rival_checks)
        if min(timed.runs_ns) <= timed.overhead.overhead_ns:
            raise Failed("below floor", timed.name, "a replay took no longer than an empty graph")
        case = next(case for case in self.plan.scored if case.name == timed.name)
        times = {
            "speedup": None,
            "baseline_ns": None,
            "median_ns": statistics.median(timed.runs_ns) - timed.overhead.overhead_ns,
        }
        if timed.rival_runs_ns:
            times = vars(score_case(Samples("", 1, timed.rival_runs_ns, timed.runs_ns, timed.overhead.overhead_ns)))
        benchmark = Benchmark.model_validate(
            {
                **timed.model_dump(include={"name", "runs_ns", "checks", "bytes", "flops"}),
                **times,
                "case": case.identity | {"seed": timed.seed},
                "baseline_runs_ns": timed.rival_runs_ns,
                "baseline_checks": timed.rival_checks,
                "baseline_alone_ns": timed.rival_alone_ns,
                "baseline_beside_ns": timed.rival_beside_ns,
                "replay_overhead": timed.overhead,
                "speed_of_light_ns": Work(timed.bytes, timed.flops).floor_ns,
            }
        )
        self.benchmarks.append(benchmark)
        if fault := floor_fault(self.board, benchmark):
            raise Failed("below floor", timed.name, fault)

    def add_peer_timing(self, name: str, timed: Timed) -> None:
        benchmark = next(benchmark for benchmark in self.benchmarks if benchmark.name == timed.name)
        benchmark.peer = Peer(name=name, runs_ns=timed.runs_ns, replay_overhead=timed.overhead, checks=timed.checks)

    def require_complete(self) -> None:
        names = {record.name for record in self.finished}
        for case in self.plan.cases:
            if case.name not in names:
                raise Failed("crash", case.name, "the worker finished without this case")

    def summary(self, bootstrap_seed: int) -> Summary:
        """Of a passed run. Only one that has every scored case and a baseline has a score."""
        if self.ready and self.ready.rival and len(self.benchmarks) == len(self.board.scored):
            return summarise(self.board, self.benchmarks, bootstrap_seed)
        return Summary(passed=True)
