"""What a board requires, as plain data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

PEAK_BYTES_PER_NS = 4800
PEAK_FLOPS_PER_NS = 989_000

# Every board has these six loads: name -> (requests, tokens of each).
LOADS = {
    "decode 1": (1, 1),
    "decode 16": (16, 1),
    "decode 32": (32, 1),
    "verify 1": (1, 8),
    "verify 16": (16, 8),
    "verify 32": (32, 8),
}


@dataclass(frozen=True)
class Work:
    """The bytes that must cross the memory bus, and the matrix arithmetic."""

    bytes: float
    flops: float

    def __add__(self, other: "Work") -> "Work":
        return Work(self.bytes + other.bytes, self.flops + other.flops)

    @property
    def floor_ns(self) -> float:
        return max(self.bytes / PEAK_BYTES_PER_NS, self.flops / PEAK_FLOPS_PER_NS)


@dataclass(frozen=True)
class Case:
    name: str
    params: dict[str, Any]  # the input generator's arguments
    load: str | None = None  # the rest is for scored cases
    weight: int = 0
    repetitions: int = 0

    @property
    def identity(self) -> dict[str, Any]:
        """The case as a record spells it, less the seed."""
        return {"load": self.load, "weight": self.weight, **self.params} if self.load else self.params


def numbered(label: str, *cases: dict[str, Any]) -> tuple[Case, ...]:
    return tuple(Case(f"{label} {number}", params) for number, params in enumerate(cases, 1))


@dataclass(frozen=True)
class Board:
    name: str
    title: str
    baseline_us: float  # the challenge's fixed figure for SGLang
    time_limit_s: int
    entry_points: tuple[str, ...]
    tests: tuple[Case, ...]
    scored: tuple[Case, ...]
    small: tuple[Case, ...]  # for the scaled-down problem on a CPU
    least_work: Callable[[Case], Work]  # whatever inputs are drawn
    incompressible_share: float  # of the bytes: lossless compression may beat the floor, but not this
    problem: str  # "module:class" of its Problem, imported only where there is torch
