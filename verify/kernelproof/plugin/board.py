"""What a board requires. A plug-in's entry point names a `Board`, in a module that does not import torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random
from typing import Any, Literal, NamedTuple, get_args

from kernelproof.records.origin import Origin
from kernelproof.records.tracks import CPU, H200, Track

ROW_ALLOWANCE = 5
Variation = Literal["shifted", "scaled up", "scaled down", "positive", "negative"]
VARIATIONS: tuple[Variation, ...] = get_args(Variation)

HOPPER = (9, 0)
CHALLENGE = "challenge"  # the suite of the Open Kernel Challenge's own boards
OTHER_SUITE = "other"


@dataclass(frozen=True)
class Work:
    """The bytes that must cross the memory bus, and the matrix arithmetic."""

    bytes: float
    flops: float

    def __add__(self, other: "Work") -> "Work":
        return Work(self.bytes + other.bytes, self.flops + other.flops)

    @property
    def floor_ns(self) -> float:
        """On an H200."""
        return H200.floor_ns(self.bytes, self.flops) or 0


@dataclass(frozen=True)
class Case:
    name: str
    params: dict[str, Any]  # the input generator's arguments
    load: str | None = None  # this, the weight and the repetitions are for scored cases
    weight: int = 0
    repetitions: int = 0
    probe: str | None = None  # the one of the problem's `probes` that takes the place of the usual check
    varied_inputs: tuple[Any, ...] = ()  # keys of `data`; if there are any, `probe` is how the judge varies them

    @property
    def identity(self) -> dict[str, Any]:
        """The case as a record spells it, less the seed."""
        if self.probe:
            return {"probe": self.probe, **self.params}
        return {"load": self.load, "weight": self.weight, **self.params} if self.load else self.params


def error_bounds(name: str, tolerance: float) -> dict[str, float]:
    """Of a whole tensor and of its worst row, as `compare` names them."""
    return {f"{name} error": tolerance, f"{name} worst row error": ROW_ALLOWANCE * tolerance}


def numbered(label: str, *cases: dict[str, Any]) -> tuple[Case, ...]:
    return tuple(Case(f"{label} {number}", params) for number, params in enumerate(cases, 1))


def probing(*probes: tuple[str, dict[str, Any]]) -> tuple[Case, ...]:
    """From the name of each probe and the parameters of its inputs."""
    return tuple(Case(f"probe {n} {name}", params, probe=name) for n, (name, params) in enumerate(probes, 1))


def varying(inputs: Sequence[Any], *cases: dict[str, Any], only: Sequence[Variation] = VARIATIONS) -> tuple[Case, ...]:
    """For the parameters of each case, one case for every way in which the judge varies those keys of `data`."""
    if isinstance(inputs, str) or not inputs:
        raise ValueError('`varying` takes a list of the inputs\' keys first, such as ["x"]')
    if unknown := set(only) - set(VARIATIONS):
        raise ValueError(f"{unknown.pop()!r} is no variation; there are {', '.join(VARIATIONS)}")
    return tuple(Case("", params, probe=how, varied_inputs=tuple(inputs)) for params in cases for how in only)


def log_uniform(random: Random, least: int, most: int) -> int:
    return round(least * (most / least) ** random.random())


def unlisted_size(random: Random, least: int, most: int, board: "Board", name: str) -> int:
    """A value of that parameter which none of the board's cases has."""
    listed = {
        case.params[name] for case in board.tests + board.scored + board.small + board.probes + board.small_probes
    }
    while (size := log_uniform(random, least, most)) in listed:
        pass
    return size


def unknown_work(_: Case) -> Work:
    """For a board that has no floors."""
    return Work(bytes=0, flops=0)


class Calling(NamedTuple):
    """How to call a solution that was written for another tool, and so lacks the board's entry points."""

    adapter: str  # "module:function", which takes the solution's module and gives an object that has them
    names: tuple[str, ...]  # that the solution defines


class Cases(NamedTuple):
    tests: tuple[Case, ...]
    probes: tuple[Case, ...]
    scored: tuple[Case, ...]


@dataclass(frozen=True, kw_only=True)
class Board:
    name: str
    title: str
    suite: str = OTHER_SUITE  # the family of boards that it is shown with
    problem: str  # "module:class" of its Problem, imported only where there is torch
    starter: Path | None = None  # an honest, naive submission, whose docstring states the problem
    statement: str = ""  # for a board with no starter
    entry_points: tuple[str, ...]
    tests: tuple[Case, ...]
    scored: tuple[Case, ...]
    small: tuple[Case, ...]  # for the scaled-down problem on a CPU
    # Any legal parameters; small ones if the flag is set. Without it the board has no hidden cases.
    draw_hidden: Callable[[Random, bool], dict[str, Any]] | None = None
    least_work: Callable[[Case], Work] = unknown_work  # whatever inputs are drawn
    most_work: Callable[[Case], Work] | None = None  # likewise
    # From a case's parameters: the checks that it must have, each with the loosest bound that it can get.
    # The judge refuses a board without them. It still loads, so that its archives from before format 3 open.
    bounds: Callable[[dict[str, Any]], dict[str, float]] | None = None
    probe_bounds: dict[str, float] = field(default_factory=dict, hash=False)  # of the probes' further checks
    probes: tuple[Case, ...] = ()
    small_probes: tuple[Case, ...] = ()
    varied: tuple[Case, ...] = ()  # checked on inputs that are not centred and of unit size
    small_varied: tuple[Case, ...] = ()
    protocol: str = "graph"
    small_scored: tuple[Case, ...] = ()  # timed on the CPU track; a board without any is only checked there
    baseline_us: float | None = None  # an official total for the baseline, such as the challenge's for SGLang
    shared_modules: tuple[str, ...] = ()  # the baseline's packages; a record lists those that a submission uses
    compute_capability: tuple[int, int] | None = None  # that a GPU must have for the baseline to run
    decode_loop: str | None = None  # "module:class" of the loop in which `integrate` runs a submission
    time_limit_s: int = 900
    incompressible_share: float = 1.0  # of the bytes: lossless compression may beat the floor, but not this
    # A loader sets the rest, for a board that it makes from files.
    origin: Origin | None = field(default=None, hash=False)  # those files, whose code runs only in the sandbox
    calling: Calling | None = None
    private_modules: tuple[str, ...] = ()  # that a submission may not import, besides the board's package
    times_its_peer: bool = False  # in every full run, since the peer needs nothing installed

    def __post_init__(self) -> None:
        for group in ("scored", "small_scored"):  # a case is its own load, and counts once, unless it says otherwise
            filled = (replace(own, load=own.load or own.name, weight=own.weight or 1) for own in getattr(self, group))
            object.__setattr__(self, group, tuple(filled))

    @property
    def kernel(self) -> str:
        """The entry point that is timed."""
        return next((name for name in self.entry_points if name != "prepare"), "kernel_fn")

    @property
    def defined_names(self) -> tuple[str, ...]:
        """What a solution must define."""
        return self.calling.names if self.calling else self.entry_points

    def varied_cases(self, on_cpu: bool) -> list[Case]:
        cases = self.small_varied if on_cpu else self.varied
        return [replace(case, name=f"varied {number} {case.probe}") for number, case in enumerate(cases, 1)]

    @property
    def package(self) -> str:
        return self.problem.partition(":")[0].partition(".")[0]

    @property
    def uses_sglang(self) -> bool:
        """Its baseline is SGLang's kernels."""
        return "sglang" in self.shared_modules

    @property
    def first_track(self) -> Track:
        return H200 if self.scored else CPU

    def cases(self, on_cpu: bool) -> Cases:
        if on_cpu:
            return Cases(self.small, self.small_probes, self.small_scored)
        return Cases(self.tests, self.probes, self.scored)
