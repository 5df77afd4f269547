"""Which cases a run has."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from kernelproof.archive.records import Mode
from kernelproof.errors import InputError
from kernelproof.problems.board import Board, Case

QUICK_REPETITIONS = 10


@dataclass(frozen=True)
class Options:
    quick: bool = False
    cases: tuple[str, ...] = ()
    on_cpu: bool = False
    seed: int | None = None  # fresh unless given
    time_limit_s: float | None = None  # the board's unless given
    peer_path: Path | None = None
    needs_baseline: bool = False


@dataclass(frozen=True)
class Plan:
    mode: Mode
    tests: list[Case]
    scored: list[Case]


def _is_named(case: Case, pattern: str) -> bool:
    """Whole words only: "decode 1" names neither "decode 16" nor "decode 16 full"."""
    return f" {pattern} " in f" {case.name} "


def plan(board: Board, options: Options) -> Plan:
    tests, scored = (list(board.small), []) if options.on_cpu else (list(board.tests), list(board.scored))
    if options.cases:
        for pattern in options.cases:
            if not any(_is_named(case, pattern) for case in tests + scored):
                names = ", ".join(case.name for case in tests + scored)
                raise InputError(f'{board.name} has no case "{pattern}"; its cases are {names}')
        tests, scored = ([c for c in cases if any(_is_named(c, p) for p in options.cases)] for cases in (tests, scored))
    if options.on_cpu:
        return Plan("cpu", tests, scored)
    if not options.quick:
        return Plan("partial" if options.cases else "full", tests, scored)
    if not options.cases:  # the lightest load and the heaviest
        tests, scored = [], [case for case in scored if case.load in (scored[0].load, scored[-1].load)]
    return Plan("quick", tests, [dataclasses.replace(case, repetitions=QUICK_REPETITIONS) for case in scored])
