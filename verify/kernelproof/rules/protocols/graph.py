"""The challenge's scoring rule: paired ratios, a median per case, a geometric mean over loads."""

from collections.abc import Sequence

import numpy as np

from kernelproof.records.timings import Floats, Samples
from kernelproof.rules.protocols.protocol import RESAMPLES, CaseScore, Protocol, Score, medians


def _pairs(samples: Samples) -> Floats:
    """One speedup for every two repetitions, which ran the two sides in opposite orders."""
    ratios = samples.net(samples.baseline_ns) / samples.net(samples.submission_ns)
    return np.sqrt(ratios[0:-1:2] * ratios[1::2])


def score_case(samples: Samples) -> CaseScore:
    speedup = float(medians(_pairs(samples)))
    baseline_ns = float(medians(samples.net(samples.baseline_ns)))
    return CaseScore(speedup, baseline_ns, baseline_ns / speedup)


def _total(cases: Sequence[Samples], times: Floats) -> Floats:
    """The geometric mean over loads of the weighted time. The last axis of `times` runs over the cases."""
    loads = dict.fromkeys(case.load for case in cases)
    weights = np.array([[case.weight * (case.load == load) for load in loads] for case in cases])
    return np.exp(np.log(times @ weights).mean(axis=-1))


def _resampled_speedups(pairs: Floats, random: np.random.RandomState) -> Floats:
    return medians(pairs[random.randint(len(pairs), size=(RESAMPLES, len(pairs)), dtype=np.int64)])


def score(cases: Sequence[Samples], bootstrap_seed: int) -> Score:
    scores = [score_case(case) for case in cases]
    baseline = np.array([case.baseline_ns for case in scores])
    baseline_total = _total(cases, baseline)
    speedup = float(baseline_total / _total(cases, np.array([case.median_ns for case in scores])))

    def bootstrap() -> Floats:
        random = np.random.RandomState(bootstrap_seed)  # unlike Generator's, its stream is frozen across versions
        resampled = np.stack([_resampled_speedups(_pairs(case), random) for case in cases], axis=1)
        return baseline_total / _total(cases, baseline / resampled)

    return Score(speedup, bootstrap, float(baseline_total) / 1000, scores)


GRAPH = Protocol(
    name="graph",
    version=1,
    title="the challenge's protocol",
    score_case=score_case,
    score=score,
    baseline_drift=0.03,
    slowed_allowance_ns=3000,
    has_fixed_cost=True,
)
