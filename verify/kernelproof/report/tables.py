"""Per-case tables, as plain cells that the terminal and the READMEs both show."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from kernelproof.records.run import Benchmark, Run
from kernelproof.records.timings import Samples
from kernelproof.rules.protocols.table import protocol_of


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]


def microseconds(ns: float | None) -> str:
    return "-" if ns is None else f"{ns / 1000:.2f}"


def mebibytes(byte_count: int | None) -> str:
    return "-" if byte_count is None else f"{byte_count / 2**20:.2f}"


def times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def percent(share: float | None) -> str:
    """With two digits, so that a small share is not shown as none."""
    if share is None:
        return "-"
    return f"{share:.{min(4, max(0, -1 - math.floor(math.log10(share)))) if share > 0 else 0}%}"


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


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


def peer_time_ns(run: Run, benchmark: Benchmark) -> float | None:
    samples = _peer_samples(benchmark)
    return protocol_of(run.protocol).score_case(samples).median_ns if samples else None


def _peer_cell(run: Run, benchmark: Benchmark) -> str:
    is_wrong = benchmark.peer and not all(check.holds for check in benchmark.peer.checks)
    return microseconds(peer_time_ns(run, benchmark)) + (" (failed a check)" if is_wrong else "")


def _peer_name(run: Run) -> str | None:
    return next((benchmark.peer.name for benchmark in run.benchmarks if benchmark.peer), None)


def peer_speedup(run: Run) -> float | None:
    """The peer's score, where it serves every case."""
    served = [samples for benchmark in run.benchmarks if (samples := _peer_samples(benchmark))]
    if not served or len(served) != len(run.benchmarks) or run.summary.speedup is None:
        return None
    return protocol_of(run.protocol).score(served, run.bootstrap_seed).speedup


class PeerLead(NamedTuple):
    name: str
    ratio: float  # the peer's time over the submission's
    cases: int  # that the peer serves with right answers


def peer_lead(run: Run) -> PeerLead | None:
    """Both are scored against the baseline's samples on those cases, and the two scores divided."""
    right = [b for b in run.benchmarks if b.peer and all(check.holds for check in b.peer.checks)]
    pairs = [(b.samples(), samples) for b in right if (samples := _peer_samples(b))]
    if not pairs:
        return None
    ours, theirs = (protocol_of(run.protocol).score(side, 0).speedup for side in zip(*pairs, strict=True))
    return PeerLead(_peer_name(run) or "", ours / theirs, len(pairs))


def peer_summary(run: Run) -> str | None:
    speedup = peer_speedup(run)
    return f"The peer {_peer_name(run)} scores {speedup:.3f}x on the same inputs." if speedup else None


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
            percent(b.speed_of_light_ns and b.speed_of_light_ns / b.median_ns),
        ]
        for b in run.benchmarks
    ]
    if not any(b.speed_of_light_ns for b in run.benchmarks):
        header, rows = header[:4], [row[:4] for row in rows]
    if any(b.peak_bytes is not None for b in run.benchmarks):
        header += ["Baseline's peak (MiB)", "Peak (MiB)"]
        for row, benchmark in zip(rows, run.benchmarks, strict=True):
            row += [mebibytes(benchmark.baseline_peak_bytes), mebibytes(benchmark.peak_bytes)]
    if peer := _peer_name(run):
        header.append(f"{peer} (us)")
        for row, benchmark in zip(rows, run.benchmarks, strict=True):
            row.append(_peer_cell(run, benchmark))
    return Table(header, rows)
