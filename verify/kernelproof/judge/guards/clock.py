"""Holds a worker's times against the parent's clock, and against the baseline's before the submission was there."""

from dataclasses import dataclass

from kernelproof.judge.failed import Failed
from kernelproof.judge.messages import Lap, Timed
from kernelproof.rules.contest import Contest
from kernelproof.rules.disturbances import most_baseline_drift

# Replays with a warm cache and no gaps cannot be much slower than one with a cold cache. These allow for the
# host's pace and the pipe's delay.
LAP_FACTOR, LAP_ALLOWANCE_NS, LAP_DELAY_NS = 1.5, 15_000, 1_000_000
SLOWED_FACTOR, SLOWED_DRIFTS = 1.25, 3  # one case may stray that many times as far as the mean of all


@dataclass
class Stopwatch:
    """The parent's own clock, from the moment when the worker may go ahead."""

    started_ns: float
    reported_ns: float = 0
    lap_started_ns: float = 0
    replay_ns: float | None = None  # the least that any lap of this case allows

    def lap(self, lap: Lap, now_ns: float) -> None:
        if lap.replays:
            each = (now_ns - self.lap_started_ns - LAP_DELAY_NS) / lap.replays
            self.replay_ns = each if self.replay_ns is None else min(each, self.replay_ns)
        self.lap_started_ns = now_ns

    def require_agreement(self, timed: Timed, now_ns: float) -> None:
        if self.replay_ns is not None and self.replay_ns > LAP_FACTOR * timed.runs_ns[-1] + LAP_ALLOWANCE_NS:
            message = (
                f"a replay took {self.replay_ns / 1000:.1f} us, and the worker said {timed.runs_ns[-1] / 1000:.1f}"
            )
            raise Failed.invalid("parent's clock", timed.name, message)
        self.replay_ns, self.reported_ns = None, self.reported_ns + sum(timed.runs_ns + timed.rival_runs_ns)
        if self.reported_ns > now_ns - self.started_ns:
            raise Failed.invalid("parent's clock", timed.name, "the samples add up to more time than has passed")


def require_unslowed(timed: Timed, contest: Contest) -> None:
    factor = max(SLOWED_FACTOR, 1 + SLOWED_DRIFTS * most_baseline_drift(contest.protocol, contest.track))
    alone, beside = timed.rival_alone_ns, timed.rival_beside_ns
    if alone and beside and beside > factor * alone + contest.protocol.slowed_allowance_ns:
        message = f"the baseline took {beside / 1000:.1f} us beside the submission, and {alone / 1000:.1f} us before it"
        raise Failed.invalid("baseline alone", timed.name, message)
