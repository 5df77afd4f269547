"""What a protocol is, and what every protocol makes of samples."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from kernelproof.records.base import ProtocolId
from kernelproof.records.timings import Floats, Samples

# Stored intervals are recomputed by audits, so these are part of the record format.
RESAMPLES = 1000
LEAST_HALF_WIDTH = 0.015


@dataclass(frozen=True)
class CaseScore:
    speedup: float
    baseline_ns: float
    median_ns: float


@dataclass(frozen=True)
class Score:
    speedup: float
    bootstrap: Callable[[], Floats]  # gives the resampled speedups, which take most of the time to score
    baseline_total_us: float
    cases: list[CaseScore]
    least_half_width: float = LEAST_HALF_WIDTH

    @functools.cached_property
    def sampled_interval(self) -> tuple[float, float]:
        """The bootstrap's own."""
        low, high = np.percentile(self.bootstrap(), [2.5, 97.5])
        return float(low), float(high)

    @property
    def interval(self) -> tuple[float, float]:
        """No narrower than two separate runs differ by."""
        low, high = self.sampled_interval
        return min(low, self.speedup * (1 - self.least_half_width)), max(
            high, self.speedup * (1 + self.least_half_width)
        )


def medians(values: Floats) -> Floats:
    """Along the last axis. Sorting gives the same bits as `np.median`, several times sooner for short rows."""
    ordered, count = np.sort(values), values.shape[-1]
    return (ordered[..., (count - 1) // 2] + ordered[..., count // 2]) / 2


@dataclass(frozen=True, kw_only=True)
class Protocol:
    name: str  # also of the module in `judge.protocols` that times by it
    version: int
    title: str  # in a sentence
    score_case: Callable[[Samples], CaseScore]
    score: Callable[[Sequence[Samples], int], Score]  # with the bootstrap's seed
    repetitions: int | None = None  # of every case, where the board does not choose
    most_repetitions: int | None = None  # where an imprecise case may get that number again and again
    baseline_drift: float  # by how much the baseline may slow down once the submission is there
    slowed_allowance_ns: float  # the noise in that measurement of one case
    has_fixed_cost: bool = False  # which is measured, and taken off every sample
    sums_the_loads: bool = False  # where the other way is their geometric mean
    runs_on_cpu: bool = False
    times_the_host: bool = False  # so that the host's processor and its other work count
    reports_time_saved: bool = False

    def sample_counts(self, boards_repetitions: int) -> range:
        """The numbers of samples that a case of a full run may have."""
        batch = self.repetitions or boards_repetitions
        return range(batch, (self.most_repetitions or batch) + 1, max(batch, 1))

    @property
    def id(self) -> ProtocolId:
        return ProtocolId(name=self.name, version=self.version)
