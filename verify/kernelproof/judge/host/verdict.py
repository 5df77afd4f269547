"""Turns a worker's measurements into a verdict."""

import functools
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from kernelproof.errors import InputError
from kernelproof.judge.failed import Failed
from kernelproof.judge.messages import Ready, Timed, Used
from kernelproof.judge.plan import Plan
from kernelproof.plugin.board import Board
from kernelproof.plugin.description import describe
from kernelproof.records.base import Check, FailureKind
from kernelproof.records.board import BoardRecord
from kernelproof.records.run import Benchmark, Mode, Peer, Summary, Test
from kernelproof.records.timings import Samples
from kernelproof.rules.contest import Contest
from kernelproof.rules.protocols.table import present_protocol
from kernelproof.rules.validity import bound_faults, work_faults

INTERPRETER_NOTICE = "The run is checked but not timed, because it ran kernels in Triton's interpreter."
RECORDED_AS_MEASURED = {
    "name",
    "runs_ns",
    "checks",
    "bytes",
    "flops",
    "redraws",
    "measurements",
    "noise",
    "off_clock_ns",
    "is_charged",
    "peak_bytes",
}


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
    shared_modules: list[str] = field(default_factory=list)
    distributions: dict[str, str] = field(default_factory=dict)
    outside_imports: dict[str, str | None] = field(default_factory=dict)
    notice: str | None = None

    @property
    def finished(self) -> list[Test | Benchmark]:
        return [*self.tests, *self.hidden, *self.probes, *self.benchmarks]

    @functools.cached_property
    def board_record(self) -> BoardRecord:
        return describe(self.board)

    @property
    def contest(self) -> Contest:
        track = self.ready.machine.track if self.ready else self.board.first_track
        return Contest(self.board_record, present_protocol(self.board), track)

    def add_usage(self, used: Used) -> None:
        self.shared_modules = used.shared_modules
        self.distributions |= used.distributions
        self.outside_imports |= used.outside_files

    def drop_times(self) -> None:
        """The run becomes a check, in which the scored cases stand in if it has no others."""
        mode: Mode = "cpu" if self.plan.on_cpu else "partial"
        self.plan = replace(self.plan, mode=mode, tests=self.plan.tests or self.plan.scored, scored=[])
        self.benchmarks, self.notice = [], INTERPRETER_NOTICE

    def _require_agreeing_board(self, name: str, faults: Iterable[str]) -> None:
        """`publish` would refuse the run for these, and they are no fault of the submission's."""
        for fault in faults:
            raise InputError(f'{self.board.name} contradicts itself: its case "{name}" {fault}')

    def add_test(self, test: Test) -> None:
        for planned, finished in zip(self.plan.groups, (self.tests, self.hidden, self.probes), strict=False):
            if any(case.name == test.name for case in planned):
                finished.append(test)
        require_right(test.name, test.checks, test.baseline_checks)
        self._require_agreeing_board(test.name, bound_faults(self.contest, test, is_probe=test in self.probes))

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
            times = vars(
                self.contest.protocol.score_case(
                    Samples("", 1, timed.rival_runs_ns, timed.runs_ns, timed.overhead.overhead_ns)
                )
            )
        benchmark = Benchmark.model_validate(
            {
                **timed.model_dump(include=RECORDED_AS_MEASURED),
                **times,
                "case": case.identity | {"seed": timed.seed},
                "baseline_runs_ns": timed.rival_runs_ns,
                "baseline_checks": timed.rival_checks,
                "baseline_alone_ns": timed.rival_alone_ns,
                "baseline_beside_ns": timed.rival_beside_ns,
                "baseline_peak_bytes": timed.rival_peak_bytes,
                "replay_overhead": timed.overhead,
                "speed_of_light_ns": self.contest.track.floor_ns(timed.bytes, timed.flops),
            }
        )
        stated = next(stated for stated in self.contest.cases.scored if stated.name == case.name)
        self._require_agreeing_board(case.name, work_faults(stated, benchmark))
        self._require_agreeing_board(case.name, bound_faults(self.contest, benchmark, is_probe=False))
        self.benchmarks.append(benchmark)
        if fault := self.contest.floor_fault(benchmark):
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
        if self.ready and self.ready.rival and 0 < len(self.benchmarks) == len(self.contest.cases.scored):
            return self.contest.summarise(self.benchmarks, bootstrap_seed)
        return Summary(passed=True)
