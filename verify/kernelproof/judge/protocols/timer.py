"""What the protocols share: two sides take turns on fresh inputs, and every timed output is checked.

Each protocol's module names its class `TIMER`.
"""

import abc
import pkgutil
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch

from kernelproof.judge.messages import Entrant, Timed, derive_seed, timer_module
from kernelproof.judge.protocols.precision import Precision
from kernelproof.judge.worker.remote import Remote
from kernelproof.judge.worker.session import Session
from kernelproof.plugin.board import Case, Work
from kernelproof.plugin.problem import Data, Problem, Trial
from kernelproof.records.base import Check, Overhead
from kernelproof.rules.protocols.protocol import Protocol

Call = Callable[[Data], Any]
MOST_REDRAWS = 3  # in one case


class Reading(NamedTuple):
    ns: int
    untimed_ns: int = 0  # for which the side's own code could also see its inputs or change its outputs


class Counted(NamedTuple):
    """The samples that count for a side."""

    runs_ns: list[int]
    off_clock_ns: float | None = None  # by how much more time it spent off the clock than the other side
    is_charged: bool = False  # that was too much, and has been added to each sample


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


def is_the_draws_fault(checks: Sequence[Check], baseline_checks: Sequence[Check]) -> bool:
    """The baseline has missed a bound, as it does on a near-tie in a router, and the submission has missed no other."""
    missed = {check.name for check in baseline_checks if not check.holds}
    return bool(missed) and all(check.holds or check.name in missed for check in checks)


class Side(abc.ABC):
    """One implementation in one case."""

    has_interpreted = False

    def __init__(self) -> None:
        self.readings: list[Reading] = []
        self.worst = WorstChecks()

    @abc.abstractmethod
    def load(self, data: Data) -> None: ...

    @abc.abstractmethod
    def time(self) -> Reading:
        """One call on what was loaded."""

    @abc.abstractmethod
    def check(self, trial: Trial) -> list[Check]:
        """Of that call."""

    @abc.abstractmethod
    def control_ns(self, data: Data) -> float:
        """Its time on fixed inputs, which can be compared with the same from another moment."""


SideMaker = Callable[[Case, Data], Side | None]  # from inputs of the case's shapes; a peer may have nothing for it


class Timer(abc.ABC):
    protocol: Protocol
    checked_calls = warm_up_calls = 0  # before those that are timed

    @abc.abstractmethod
    def contestant(self, session: Session, entrant: Entrant, role: str | None = None) -> Remote:
        """As `Session.prepared`, with the runner ready for this protocol."""

    @abc.abstractmethod
    def side(self, contestant: Remote, data: Data) -> Side: ...

    @abc.abstractmethod
    def rival(self, session: Session, role: Literal["baseline", "peer"], call: Call) -> SideMaker:
        """`call` is that rival in the worker's own process."""

    def overhead(self) -> Overhead:
        return Overhead(overhead_ns=0)

    def samples(self, side: Side, other: Side | None) -> Counted:
        return Counted([reading.ns for reading in side.readings])


def timer_of(protocol: str, device: torch.device) -> Timer:
    return pkgutil.resolve_name(f"{timer_module(protocol)}:TIMER")(device)


def control_data(problem: Problem, case: Case, seed: int) -> Data:
    """One fixed input of the case, on which nothing is scored."""
    return problem.draw(case, derive_seed(seed, "capture")).data


def time_in_turn(sides: Sequence[Side], data: Data, repetition: int) -> list[Reading]:
    for side in sides:
        side.load(data)
    readings = {side: side.time() for side in (sides if repetition % 2 else reversed(sides))}
    return [readings[side] for side in sides]


def _alternate(
    problem: Problem,
    case: Case,
    seed: int,
    sides: Sequence[Side],
    timer: Timer,
    most_redraws: int,
    precision: Precision | None,
) -> tuple[list[Work], int, bool]:
    """Fills in each side's readings and checks. A wrong output ends it.

    Gives the draws' work, the redraws, and whether every repetition was made.
    """
    needed, redraws, repetition = [], 0, -timer.checked_calls - timer.warm_up_calls
    repetitions = case.repetitions
    while repetition < repetitions and all(side.worst.hold and not side.has_interpreted for side in sides):
        trial = problem.draw(
            case, derive_seed(seed, f"{repetition} after {redraws} redraws" if redraws else repetition)
        )
        readings = time_in_turn(sides, trial.data, repetition)
        is_warm_up = -timer.warm_up_calls <= repetition < 0
        checks = [[] if is_warm_up else side.check(trial) for side in sides]
        if redraws < most_redraws and is_the_draws_fault(*checks):
            redraws += 1
            continue
        needed.append(trial.work)
        for side, reading, side_checks in zip(sides, readings, checks, strict=True):
            side.worst.add(side_checks)
            side.readings += [reading] if repetition >= 0 else []
        repetition += 1
        if repetition == repetitions and precision and all(side.worst.hold for side in sides):
            repetitions += precision.further_repetitions(*([own.ns for own in side.readings] for side in sides))
    return needed, redraws, repetition == repetitions


def time_case(
    problem: Problem,
    case: Case,
    seed: int,
    sides: Sequence[Side],
    timer: Timer,
    redraws: bool = False,
    precision: Precision | None = None,
) -> Timed:
    """`sides` is the implementation under test, then its rival if there is one. `redraws` is for a baseline."""
    own, rival = sides[0], sides[1] if sides[1:] else None
    overhead = timer.overhead()
    most_redraws = MOST_REDRAWS if redraws and rival else 0
    needed, redrawn, is_complete = _alternate(
        problem, case, seed, sides, timer, most_redraws, precision if rival else None
    )
    timed = Timed(
        name=case.name,
        seed=seed,
        overhead=overhead,
        runs_ns=[],
        rival_runs_ns=[],
        checks=list(own.worst.by_name.values()),
        rival_checks=list(rival.worst.by_name.values()) if rival else [],
        bytes=statistics.median(work.bytes for work in needed),
        flops=statistics.median(work.flops for work in needed),
        redraws=redrawn,
    )
    if is_complete:
        timed.runs_ns, timed.off_clock_ns, timed.is_charged = timer.samples(own, rival)
        timed.rival_runs_ns = timer.samples(rival, own).runs_ns if rival else []
    return timed
