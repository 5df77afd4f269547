"""The eager protocol's score: a case's time is the median of its calls, and the speedup a ratio of sums."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from kernelproof.records.timings import Floats, Samples
from kernelproof.rules.protocols.protocol import (
    LEAST_HALF_WIDTH,
    RESAMPLES,
    CaseScore,
    Protocol,
    Score,
    medians,
)

ROUNDS, CALLS = 3, 10
LEAST_HALF_WIDTH_2 = 0.05  # separate runs differ by more on a host's clock than on a GPU's

CaseTime = Callable[[Floats], Floats]  # from [..., round, call]


def _median_of_calls(times: Floats) -> Floats:
    return medians(times.reshape(*times.shape[:-2], -1))


def _median_of_means(times: Floats) -> Floats:
    return medians(times.mean(axis=-1))


def _rounds(samples: Samples) -> Floats:
    """[side, round, call], the baseline first. A quick run has one round."""
    times = np.stack([samples.net(samples.baseline_ns), samples.net(samples.submission_ns)])
    rounds, rest = divmod(times.shape[1], CALLS)
    return times.reshape(2, 1 if rest else rounds, -1)


def _case_score(case_time: CaseTime, samples: Samples) -> CaseScore:
    baseline_ns, own_ns = case_time(_rounds(samples)).tolist()
    return CaseScore(baseline_ns / own_ns, baseline_ns, own_ns)


def _resampled_times(case_time: CaseTime, samples: Samples, random: np.random.RandomState) -> Floats:
    """[side, resample]. Rounds are drawn, and then pairs of calls in each, because a host's pace comes in spells."""
    times = _rounds(samples)
    _, rounds, calls = times.shape
    which_rounds = random.randint(rounds, size=(RESAMPLES, rounds, 1), dtype=np.int64)
    which_calls = random.randint(calls, size=(RESAMPLES, rounds, calls), dtype=np.int64)
    return case_time(times.reshape(2, -1).take(which_rounds * calls + which_calls, axis=1))


def _score(case_time: CaseTime, least_half_width: float, cases: Sequence[Samples], bootstrap_seed: int) -> Score:
    scores, weights = [_case_score(case_time, case) for case in cases], np.array([case.weight for case in cases])
    baseline_ns, own_ns = (weights @ [[own.baseline_ns, own.median_ns] for own in scores]).tolist()

    def bootstrap() -> Floats:
        random = np.random.RandomState(bootstrap_seed)
        baselines, owns = np.stack([_resampled_times(case_time, case, random) for case in cases], axis=-1) @ weights
        return baselines / owns

    return Score(baseline_ns / own_ns, bootstrap, baseline_ns / 1000, scores, least_half_width)


EAGER = Protocol(
    name="eager",
    version=2,
    title="the eager protocol",
    score_case=functools.partial(_case_score, _median_of_calls),
    score=functools.partial(_score, _median_of_calls, LEAST_HALF_WIDTH_2),
    repetitions=ROUNDS * CALLS,
    most_repetitions=30 * ROUNDS * CALLS,
    baseline_drift=1,  # the sides take turns, so a shared host whose pace changes by 1.7 times slows them alike
    slowed_allowance_ns=20_000,
    sums_the_loads=True,
    runs_on_cpu=True,
    times_the_host=True,
    reports_time_saved=True,
)
# Version 1 timed both sides in one process, by that process's own clock. One stall of the host could move its means.
EAGER_1 = dataclasses.replace(
    EAGER,
    version=1,
    most_repetitions=None,
    score_case=functools.partial(_case_score, _median_of_means),
    score=functools.partial(_score, _median_of_means, LEAST_HALF_WIDTH),
    baseline_drift=0.15,
)
