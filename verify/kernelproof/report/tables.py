"""Per-case tables, as plain cells that the terminal and the READMEs both show."""

from collections.abc import Mapping
from dataclasses import dataclass

from kernelproof.records.run import Benchmark, Run
from kernelproof.records.timings import Samples
from kernelproof.rules.scoring import CaseScore, score, score_case


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]


def microseconds(ns: float | None) -> str:
    return "-" if ns is None else f"{ns / 1000:.2f}"


def times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def _peer_samples(benchmark: Benchmark) -> Samples | None:
    """The peer in the submission's place: it saw the same inputs, so its samples pair with the baseline's."""
    peer = benchmark.peer
    if peer is None or len(peer.runs_ns) != len(benchmark.baseline_runs_ns):
        return None
    overhead = benchmark.replay_overhead.overhead_ns
    if min(peer.runs_ns) <= peer.replay_overhead.overhead_ns:
        return None
    runs = [ns - peer.replay_overhead.overhead_ns + overhead for ns in peer.runs_ns]
    return Samples(benchmark.case.load, benchmark.case.weight, benchmark.baseline_runs_ns, runs, overhead)


def _peer_cell(benchmark: Benchmark) -> str:
    if not benchmark.peer or not (samples := _peer_samples(benchmark)):
        return "-"
    correct = all(check.holds for check in benchmark.peer.checks)
    return microseconds(score_case(samples).median_ns) + ("" if correct else " (failed a check)")


def _peer_name(run: Run) -> str | None:
    return next((benchmark.peer.name for benchmark in run.benchmarks if benchmark.peer), None)


def peer_summary(run: Run) -> str | None:
    """The peer's score, where it serves every case."""
    served = [samples for benchmark in run.benchmarks if (samples := _peer_samples(benchmark))]
    if not served or len(served) != len(run.benchmarks) or run.summary.speedup is None:
        return None
    return f"{_peer_name(run)} scores {score(served, run.bootstrap_seed).speedup:.3f}x on the same inputs."


def borrowing_summary(run: Run) -> str | None:
    used = ", ".join(run.baseline_modules_used)
    return f"It uses these of the baseline's modules: {used}." if used else None


def case_table(run: Run) -> Table:
    header = ["Case", "Baseline (us)", "Time (us)", "Speedup", "TB/s", "Floor (us)", "Share of the floor"]
    rows = [
        [
            b.name,
            microseconds(b.baseline_ns),
            microseconds(b.median_ns),
            times(b.speedup),
            f"{b.bytes / b.median_ns / 1000:.2f}",
            microseconds(b.speed_of_light_ns),
            f"{b.speed_of_light_ns / b.median_ns:.0%}",
        ]
        for b in run.benchmarks
    ]
    if peer := _peer_name(run):
        header.append(f"{peer} (us)")
        for row, benchmark in zip(rows, run.benchmarks, strict=True):
            row.append(_peer_cell(benchmark))
    return Table(header, rows)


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


def compare_cases(a: RunOutline, b: RunOutline) -> list[CaseComparison]:
    """Two runs draw different inputs, so where both have a baseline their speedups are compared, not their times."""
    in_a, in_b = dict(a.cases), dict(b.cases)

    def compare(name: str) -> CaseComparison:
        left, right = in_a.get(name), in_b.get(name)
        ratio = None
        if left and right:
            ratio = right.speedup / left.speedup if left.speedup and right.speedup else left.median_ns / right.median_ns
        return CaseComparison(name, left.median_ns if left else None, right.median_ns if right else None, ratio)

    return [compare(name) for name in in_a | in_b]
