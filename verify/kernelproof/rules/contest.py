"""A board under a protocol on a track: all that the rules depend on besides the run."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelproof.records.board import BoardRecord, CaseSet
from kernelproof.records.run import Benchmark, Run, Summary
from kernelproof.records.tracks import Track
from kernelproof.rules.protocols.protocol import Protocol
from kernelproof.rules.protocols.table import protocol_of


@dataclass(frozen=True)
class Contest:
    board: BoardRecord
    protocol: Protocol
    track: Track

    @classmethod
    def of(cls, board: BoardRecord, run: Run) -> "Contest":
        return cls(board, protocol_of(run.protocol), run.track or board.first_track)

    @property
    def cases(self) -> CaseSet:
        return self.board.cases_on(self.track)

    @property
    def official_us(self) -> float | None:
        """The board's official total for the baseline, which was measured on its first track."""
        return self.board.baseline_us if self.track == self.board.first_track else None

    def summarise(self, benchmarks: Sequence[Benchmark], bootstrap_seed: int) -> Summary:
        """Of a passed run that has every scored case and a baseline."""
        scored = self.protocol.score([benchmark.samples() for benchmark in benchmarks], bootstrap_seed)
        return Summary(
            passed=True,
            speedup=scored.speedup,
            speedup_ci=scored.interval,
            score_us=(self.official_us or scored.baseline_total_us) / scored.speedup,
            measured_baseline_us=scored.baseline_total_us,
            time_saved=max(0, 1 - 1 / scored.speedup) if self.protocol.reports_time_saved else None,
        )

    def floor_fault(self, benchmark: Benchmark) -> str | None:
        least_ns = self.track.floor_ns(benchmark.bytes * self.board.incompressible_share, benchmark.flops)
        if least_ns is None or benchmark.median_ns >= least_ns:
            return None
        return f"{benchmark.median_ns / 1000:.2f} us is faster than the hardware allows ({least_ns / 1000:.2f} us)"
