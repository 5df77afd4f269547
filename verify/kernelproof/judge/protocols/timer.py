"""What the worker needs of a protocol. Each protocol's module names its class `TIMER`."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from kernelproof.boards.board import Case, Work
from kernelproof.boards.problem import Data, Problem
from kernelproof.judge.messages import Timed, derive_seed
from kernelproof.judge.worker.contestant import Contestant
from kernelproof.records.base import Check, Overhead

Call = Callable[[Data], Any]


def _severity(check: Check) -> float:
    return float("inf") if check.error is None or check.error > check.bound else check.error / (check.bound or 1)


class WorstChecks:
    """For each check, the repetition that came closest to its bound."""

    def __init__(self) -> None:
        self.by_name: dict[str, Check] = {}

    def add(self, checks: Iterable[Check]) -> None:
        for check in checks:
            self.by_name[check.name] = max(self.by_name.get(check.name, check), check, key=_severity)

    @property
    def hold(self) -> bool:
        return all(check.holds for check in self.by_name.values())


class Measured(Protocol):
    runs_ns: list[int]
    worst: WorstChecks


def timed_case(
    case: Case,
    seed: int,
    sides: Sequence[Measured],
    needed: Sequence[Work],
    overhead: Overhead,
    rival_beside_ns: float | None,
) -> Timed:
    """`sides` is the implementation under test, then its rival if there is one."""
    own, *rivals = sides
    return Timed(
        name=case.name,
        seed=seed,
        overhead=overhead,
        runs_ns=own.runs_ns,
        rival_runs_ns=[ns for rival in rivals for ns in rival.runs_ns],
        checks=list(own.worst.by_name.values()),
        rival_checks=[check for rival in rivals for check in rival.worst.by_name.values()],
        bytes=statistics.median(work.bytes for work in needed),
        flops=statistics.median(work.flops for work in needed),
        rival_beside_ns=rival_beside_ns,
    )


def control_data(problem: Problem, case: Case, seed: int) -> Data:
    """One fixed input of the case, on which nothing is scored."""
    return problem.draw(case, derive_seed(seed, "capture")).data


class Timer(Protocol):
    def control_ns(self, baseline: Call, data: Data) -> float:
        """Its time on fixed inputs, which can be compared with the same from another moment."""

    def time_submission(
        self, problem: Problem, case: Case, seed: int, contestant: Contestant, baseline: Call | None
    ) -> Timed:
        """A wrong output ends the case."""

    def time_pair(self, problem: Problem, case: Case, seed: int, new: Call, old: Call) -> Timed:
        """Of two submissions, which are called as `Contestant.call` is."""

    def time_peer(self, problem: Problem, case: Case, seed: int, peer: Call) -> Timed: ...
