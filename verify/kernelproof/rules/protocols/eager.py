"""The eager protocol's score: a case's time is the median of its rounds' means, and the speedup a ratio of sums."""

from collections.abc import Sequence

import numpy as np

from kernelproof.records.timings import Floats, Samples
from kernelproof.rules.protocols.protocol import RESAMPLES, CaseScore, Protocol, Score, interval_of

ROUNDS, CALLS = 3, 10


def _rounds(samples: Samples) -> Floats:
    """[side, round, call], the baseline first. A quick run has one round."""
    times = np.stack([samples.net(samples.baseline_ns), samples.net(samples.submission_ns)])
    rounds, rest = divmod(times.shape[1], CALLS)
    return times.reshape(2, 1 if rest else rounds, -1)


def _case_score(samples: Samples) -> CaseScore:
    baseline_ns, own_ns = np.median(_rounds(samples).mean(axis=-1), axis=-1).tolist()
    return CaseScore(baseline_ns / own_ns, baseline_ns, own_ns)


def _resampled_times(samples: Samples, random: np.random.RandomState) -> Floats:
    """[side, resample]. Rounds are drawn, and then pairs of calls in each, because a host's pace comes in spells."""
    times = _rounds(samples)
    _, rounds, calls = times.shape
    which_rounds = random.randint(rounds, size=(RESAMPLES, rounds, 1), dtype=np.int64)
    which_calls = random.randint(calls, size=(RESAMPLES, rounds, calls), dtype=np.int64)
    return np.median(times[:, which_rounds, which_calls].mean(axis=-1), axis=-1)


def _score(cases: Sequence[Samples], bootstrap_seed: int) -> Score:
    scores, weights = list(map(_case_score, cases)), np.array([case.weight for case in cases])
    baseline_ns, own_ns = (weights @ [[own.baseline_ns, own.median_ns] for own in scores]).tolist()
    random = np.random.RandomState(bootstrap_seed)
    baselines, owns = np.stack([_resampled_times(case, random) for case in cases], axis=-1) @ weights
    return Score(baseline_ns / own_ns, interval_of(baselines / owns), baseline_ns / 1000, scores)


EAGER = Protocol(
    name="eager",
    version=1,
    title="the eager protocol",
    score_case=_case_score,
    score=_score,
    repetitions=ROUNDS * CALLS,
    baseline_drift=0.15,
    slowed_allowance_ns=20_000,
    sums_the_loads=True,
    runs_on_cpu=True,
    reports_time_saved=True,
)
