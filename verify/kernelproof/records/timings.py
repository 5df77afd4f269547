"""Raw samples, in the challenge's names: all that scoring reads of any run."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field, model_validator

from kernelproof.records import format_1
from kernelproof.records.base import Overhead, ProtocolId, Record, require_times

Floats = NDArray[np.float64]
Times = Annotated[list[int | float], Field(fail_fast=True)]  # describing each of many faults takes gigabytes

# The bootstrap draws every sample a thousand times, and holds one case's draws at once.
MOST_CASES = 1000
MOST_SAMPLES_OF_A_CASE, MOST_SAMPLES = 10_000, 100_000  # of each side


def require_scorable(sample_counts: Sequence[int]) -> None:
    """Takes the number of samples in each case of a run."""
    if len(sample_counts) > MOST_CASES:
        raise ValueError(f"has {len(sample_counts):,} cases; the limit is {MOST_CASES:,}")
    if max(sample_counts, default=0) > MOST_SAMPLES_OF_A_CASE:
        raise ValueError(f"has a case of {max(sample_counts):,} samples; the limit is {MOST_SAMPLES_OF_A_CASE:,}")
    if sum(sample_counts) > MOST_SAMPLES:
        raise ValueError(f"has {sum(sample_counts):,} samples of each side; the limit is {MOST_SAMPLES:,}")


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


@dataclass(frozen=True)
class Samples:
    """One case's times in ns, with the fixed cost of a replay still in them."""

    load: str
    weight: float
    baseline_ns: Sequence[float]
    submission_ns: Sequence[float]
    overhead_ns: float

    def net(self, times: Sequence[float]) -> Floats:
        return np.asarray(times, dtype=np.float64) - self.overhead_ns


class CaseId(Record):
    """A scored case. The board's own parameters are further fields."""

    model_config = ConfigDict(extra="allow")

    load: str
    weight: Annotated[int | float, Field(gt=0, le=1e12)]


class Timing(Record):
    """All that scoring needs of one case, in the challenge's names."""

    name: str = ""
    case: CaseId
    baseline_runs_ns: Times
    runs_ns: Times
    replay_overhead: Overhead

    @model_validator(mode="after")
    def _samples_can_be_scored(self) -> Self:
        label = f'case "{self.name or self.case.load}"'
        if len(self.runs_ns) != len(self.baseline_runs_ns):
            raise ValueError(f"{label} has {len(self.runs_ns)} samples, the baseline {len(self.baseline_runs_ns)}")
        if len(self.runs_ns) < 2:
            raise ValueError(f"{label} needs at least one pair of samples")
        if len(self.runs_ns) > MOST_SAMPLES_OF_A_CASE:
            raise ValueError(f"{label} has {len(self.runs_ns):,} samples; the limit is {MOST_SAMPLES_OF_A_CASE:,}")
        require_times(label, self.runs_ns + self.baseline_runs_ns, self.replay_overhead)
        return self

    def identity(self) -> Hashable:
        """Records of the challenge have no names, and may leave a case's parameters out."""
        return self.name or _hashable((self.case if self.case.model_extra else self).model_dump())

    def samples(self) -> Samples:
        overhead = self.replay_overhead.overhead_ns
        return Samples(self.case.load, self.case.weight, self.baseline_runs_ns, self.runs_ns, overhead)


class Timings(Record):
    """Any run, ours or the challenge's, as far as scoring reads it."""

    benchmarks: Annotated[list[Timing], Field(min_length=1, fail_fast=True)]
    bootstrap_seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    protocol: ProtocolId = ProtocolId.model_validate(format_1.PROTOCOL)

    @model_validator(mode="after")
    def _cases_can_be_scored(self) -> Self:
        require_scorable([len(timing.runs_ns) for timing in self.benchmarks])
        seen: set[Hashable] = set()
        for timing in self.benchmarks:
            if (identity := timing.identity()) in seen:
                raise ValueError(f'case "{timing.name or timing.case.load}" appears twice')
            seen.add(identity)
        return self
