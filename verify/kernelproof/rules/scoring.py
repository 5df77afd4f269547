"""The challenge's scoring rule: paired ratios, a median per case, a geometric mean over loads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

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
    interval: tuple[float, float]
    baseline_total_us: float
    cases: list[CaseScore]


def score_case(samples: Samples) -> CaseScore:
    speedup = float(np.median(samples.pairs()))
    baseline_ns = float(np.median(samples.net(samples.baseline_ns)))
    return CaseScore(speedup, baseline_ns, baseline_ns / speedup)


def _total(cases: Sequence[Samples], times: Floats) -> Floats:
    """The geometric mean over loads of the weighted time. The last axis of `times` runs over the cases."""
    loads = dict.fromkeys(case.load for case in cases)
    weights = np.array([[case.weight * (case.load == load) for load in loads] for case in cases])
    return np.exp(np.log(times @ weights).mean(axis=-1))


def _resampled_speedups(pairs: Floats, random: np.random.RandomState) -> Floats:
    return np.median(pairs[random.randint(len(pairs), size=(RESAMPLES, len(pairs)), dtype=np.int64)], axis=1)


def score(cases: Sequence[Samples], bootstrap_seed: int) -> Score:
    scores = [score_case(case) for case in cases]
    baseline = np.array([case.baseline_ns for case in scores])
    baseline_total = _total(cases, baseline)
    speedup = float(baseline_total / _total(cases, np.array([case.median_ns for case in scores])))

    random = np.random.RandomState(bootstrap_seed)  # unlike Generator's, its stream is frozen across versions
    resampled = np.stack([_resampled_speedups(case.pairs(), random) for case in cases], axis=1)
    low, high = np.percentile(baseline_total / _total(cases, baseline / resampled), [2.5, 97.5])
    interval = min(float(low), speedup * (1 - LEAST_HALF_WIDTH)), max(float(high), speedup * (1 + LEAST_HALF_WIDTH))
    return Score(speedup, interval, float(baseline_total) / 1000, scores)
