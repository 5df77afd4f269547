"""Two runs of one board, case by case."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kernelproof.archive.scores import require_short_names, rescore
from kernelproof.errors import InputError
from kernelproof.records.files import read_json, validate
from kernelproof.records.run import Benchmark, Run
from kernelproof.records.timings import require_scorable
from kernelproof.rules.protocols.protocol import CaseScore


@dataclass(frozen=True)
class CaseComparison:
    case: str
    a_ns: float | None
    b_ns: float | None
    b_over_a: float | None  # how many times faster B is


@dataclass(frozen=True)
class RunOutline:
    problem: str | None
    speedup: float | None
    cases: Mapping[str, Benchmark | CaseScore]


def _compare_cases(a: RunOutline, b: RunOutline) -> list[CaseComparison]:
    """Two runs draw different inputs, so where both have a baseline their speedups are compared, not their times."""
    in_a, in_b = dict(a.cases), dict(b.cases)

    def compare(name: str) -> CaseComparison:
        left, right = in_a.get(name), in_b.get(name)
        ratio = None
        if left and right:
            ratio = right.speedup / left.speedup if left.speedup and right.speedup else left.median_ns / right.median_ns
        return CaseComparison(name, left.median_ns if left else None, right.median_ns if right else None, ratio)

    return [compare(name) for name in in_a | in_b]


def _outline(path: Path) -> RunOutline:
    if "format_version" in (document := read_json(path)):  # ours, which may have no baseline to be scored against
        run = validate(Run, document, path)
        try:
            require_scorable([len(benchmark.runs_ns) for benchmark in run.benchmarks])
        except ValueError as error:
            raise InputError(f"{path}: {error}") from None
        require_short_names((benchmark.name for benchmark in run.benchmarks), path)
        return RunOutline(run.problem, run.summary.speedup, {benchmark.name: benchmark for benchmark in run.benchmarks})
    found = rescore(path)
    return RunOutline(found.problem, found.scored.speedup, dict(zip(found.names, found.scored.cases, strict=True)))


def compare_runs(a: Path, b: Path) -> tuple[RunOutline, RunOutline, list[CaseComparison]]:
    left, right = _outline(a), _outline(b)
    if left.problem and right.problem and left.problem != right.problem:
        raise InputError(f"{a} is a run of {left.problem} and {b} of {right.problem}")
    cases = _compare_cases(left, right)
    if any(case.b_over_a == math.inf for case in cases):
        raise InputError(f"{a} and {b}: a time or a speedup is too close to zero for them to be compared")
    return left, right, cases
