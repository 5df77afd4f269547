"""Which cases a run has."""

import dataclasses
import itertools
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from kernelproof.errors import InputError
from kernelproof.judge.messages import derive_seed
from kernelproof.plugin.board import Board, Case, numbered
from kernelproof.plugin.description import Params, bounds_of, describe
from kernelproof.records.board import HIDDEN_CASES, HiddenCases
from kernelproof.records.run import Mode
from kernelproof.records.timings import require_scorable
from kernelproof.rules.protocols.table import present_protocol

QUICK_REPETITIONS = 10
SMALL_HIDDEN_CASES = 1
MOST_HIDDEN_DRAWS = 1000
REUSED_BUFFERS = "reused buffers"  # the judge's own probe, for every board


@dataclass(frozen=True)
class Options:
    quick: bool = False
    cases: tuple[str, ...] = ()
    on_cpu: bool = False
    seed: int | None = None  # fresh unless given
    time_limit_s: float | None = None  # the board's unless given
    peer_path: Path | None = None
    skips_peer: bool = False  # even of a board that would time it unasked
    needs_baseline: bool = False
    archive: Path = Path()  # whose files the submission may not touch
    gpu: str | None = None  # the first visible one unless given
    sandbox: bool = True


@dataclass(frozen=True)
class Plan:
    mode: Mode
    tests: list[Case] = field(default_factory=list)
    hidden: list[Case] = field(default_factory=list)
    probes: list[Case] = field(default_factory=list)
    scored: list[Case] = field(default_factory=list)
    on_cpu: bool = False

    @property
    def groups(self) -> list[list[Case]]:
        return [self.tests, self.hidden, self.probes, self.scored]

    @property
    def cases(self) -> list[Case]:
        return [case for group in self.groups for case in group]


def _is_named(case: Case, pattern: str) -> bool:
    """Whole words only: "decode 1" names neither "decode 16" nor "decode 16 full"."""
    return f" {pattern} " in f" {case.name} "


def _hidden_cases(board: Board, on_cpu: bool, random: Random, count: int) -> tuple[Case, ...]:
    """An audit holds them to the bounds in the board's record, so the rare draw that is outside those is skipped."""
    if not (draw := board.draw_hidden):
        return ()
    record = describe(board)
    allowed: HiddenCases = (record.cpu if on_cpu else record.gpu).hidden

    def is_allowed(params: Params) -> bool:
        bounds = bounds_of(board, params)
        is_within = all(bound <= allowed.bounds.get(name, -1) for name, bound in bounds.items())
        return is_within and bounds.keys() >= set(allowed.checks)

    draws = (draw(random, on_cpu) for _ in range(MOST_HIDDEN_DRAWS))
    if len(chosen := list(itertools.islice(filter(is_allowed, draws), count))) < count:
        raise InputError(f"{board.name}: the names of a hidden case's checks must not change with every draw")
    return numbered("hidden", *chosen)


def _everything(board: Board, on_cpu: bool, seed: int) -> Plan:
    (tests, probes, scored), protocol = board.cases(on_cpu), present_protocol(board)
    if not (on_cpu or scored):
        raise InputError(f"{board.name} is timed on a CPU alone; give --device cpu")
    if on_cpu and scored and not protocol.runs_on_cpu:
        raise InputError(f"{board.name} has `small_scored` cases, but the {protocol.name} protocol cannot time a CPU")
    if len(board.entry_points) != 1 + ("prepare" in board.entry_points):
        raise InputError(f"{board.name} must name one function to time in `entry_points`, and may name `prepare` too")
    if not tests:
        raise InputError(f"{board.name} has no `{'small' if on_cpu else 'tests'}` cases")
    if not board.bounds:
        raise InputError(
            f"{board.name} has no `bounds`; give it each check's loosest one,"
            ' such as bounds=lambda params: error_bounds("output", 0.01)'
        )
    random, count = Random(derive_seed(seed, "hidden cases")), HIDDEN_CASES if scored else SMALL_HIDDEN_CASES
    hidden = _hidden_cases(board, on_cpu, random, count)
    reuse = Case(f"probe {REUSED_BUFFERS}", (probes or tests)[0].params, probe=REUSED_BUFFERS)
    timed = [dataclasses.replace(case, repetitions=protocol.repetitions or case.repetitions) for case in scored]
    if case := next((case for case in timed if case.repetitions < 2), None):
        raise InputError(f'{board.name} must give its case "{case.name}" two repetitions or more')
    try:
        require_scorable([case.repetitions for case in timed])
    except ValueError as error:
        raise InputError(f"{board.name} {error}") from None
    return Plan(
        "full" if scored else "cpu",
        list(tests),
        list(hidden),
        [reuse, *probes, *board.varied_cases(on_cpu)],
        timed,
        on_cpu,
    )


def briefly(cases: list[Case]) -> list[Case]:
    return [dataclasses.replace(case, repetitions=QUICK_REPETITIONS) for case in cases]


def plan(board: Board, options: Options, seed: int = 0) -> Plan:
    """The hidden cases follow from the seed. The mode "cpu" is a check on a board that is not timed there."""
    chosen = _everything(board, options.on_cpu, seed)
    if options.cases:
        for pattern in options.cases:
            if not any(_is_named(case, pattern) for case in chosen.cases):
                names = ", ".join(case.name for case in chosen.cases)
                raise InputError(f'{board.name} has no case "{pattern}"; its cases are {names}')
        tests, hidden, probes, scored = (
            [c for c in cases if any(_is_named(c, p) for p in options.cases)] for cases in chosen.groups
        )
        chosen = Plan("cpu" if chosen.mode == "cpu" else "partial", tests, hidden, probes, scored, options.on_cpu)
    if chosen.mode == "cpu" or not options.quick:
        return chosen
    if not options.cases:  # the lightest load and the heaviest
        loads = chosen.scored[0].load, chosen.scored[-1].load
        chosen = Plan("quick", scored=[case for case in chosen.scored if case.load in loads], on_cpu=options.on_cpu)
    return dataclasses.replace(chosen, mode="quick", scored=briefly(chosen.scored))
