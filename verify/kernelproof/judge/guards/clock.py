"""Holds the times that a runner reports against those that the worker saw between each replay's two marks."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from kernelproof.judge.guards.violation import Violation
from kernelproof.judge.link.marks import Reading

MARGIN_SHARE, MARGIN_NS = 0.03, 250  # of a case's time, and for the jitter in the median of its replays
LEAST_CLEAR_SHARE = 0.7
UNSEEN = "the host was too busy for the judge's clock to see the replays"


class Counted(NamedTuple):
    """The samples that count for a side."""

    runs_ns: list[int]
    off_clock_ns: float | None = None  # by how much a call took longer than measured, as far as the worker could see
    is_charged: bool = False  # that was too much, and has been added to each sample
    noise: str | None = None


def charged_beyond(margin_ns: float, times: list[int], off_clock_ns: float) -> Counted:
    if off_clock_ns <= margin_ns:
        return Counted(times, off_clock_ns)
    return Counted([ns + round(off_clock_ns) for ns in times], off_clock_ns, is_charged=True)


def _is_mostly_clear(readings: Sequence[Reading]) -> bool:
    return sum(own.is_clear for own in readings) >= LEAST_CLEAR_SHARE * len(readings)


def cost_of_the_marks(readings: Sequence[Reading]) -> float | None:
    """From a runner that has no submission yet. It differs between processes by up to half a microsecond."""
    excesses = [own.middle_ns - own.ns for own in readings if own.is_clear]
    return statistics.median(excesses) if _is_mostly_clear(readings) else None


def held_against_the_marks(readings: Sequence[Reading], marks_ns: float | None, overhead_ns: float) -> Counted:
    """A shortfall past the margin is added to the samples, and one past twice the margin is a broken rule.

    A replay that the worker did not see clearly is believed, so a busy host accuses nobody.
    """
    times = [own.ns for own in readings]
    if marks_ns is None or not _is_mostly_clear(readings):
        return Counted(times, noise=UNSEEN)
    reported = [max(ns - overhead_ns, 1) for ns in times]
    seen = [max((own.middle_ns - marks_ns if own.is_clear else own.ns) - overhead_ns, 1) for own in readings]
    ratios = [own_seen / own_reported for own_seen, own_reported in zip(seen, reported, strict=True)]
    # The score is a median over pairs of replays, so false samples count as they would count there.
    ratio = statistics.median(math.sqrt(a * b) for a, b in zip(ratios[::2], ratios[1::2], strict=False))
    seen_ns = statistics.median(seen)
    off_clock_ns, margin_ns = seen_ns - seen_ns / ratio, MARGIN_SHARE * seen_ns + MARGIN_NS
    if abs(off_clock_ns) > 2 * margin_ns:
        message = f"a replay took {seen_ns / 1000:.2f} us, and its process reported {seen_ns / ratio / 1000:.2f}"
        raise Violation("parent's clock", message)
    return charged_beyond(margin_ns, times, off_clock_ns)
