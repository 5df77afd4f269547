"""Holds the times that a runner reports against those that the worker saw between each replay's two marks."""

import math
import statistics
from collections.abc import Sequence

from kernelproof.judge.guards.violation import Violation
from kernelproof.judge.link.marks import Reading

MOST_HIDDEN_SHARE = 0.03  # of a case's time
MARKS_JITTER_NS = 250  # in the median of a case's replays
LEAST_CLEAR_SHARE = 0.7
UNSEEN = "the host was too busy for the judge's clock to see the replays"


def _is_mostly_clear(readings: Sequence[Reading]) -> bool:
    return sum(own.is_clear for own in readings) >= LEAST_CLEAR_SHARE * len(readings)


def time_off_the_clock(
    readings: Sequence[Reading], trusted: Sequence[Reading], overhead_ns: float, jitter_ns: float = MARKS_JITTER_NS
) -> float | None:
    """By how much a replay took longer than was reported. Raises if that is too much, and gives None if it is unknown.

    `trusted` are of the worker's own replays, which show what the marks themselves add. A replay that the worker did
    not see clearly is believed, so a busy host accuses nobody.
    """
    if not (_is_mostly_clear(readings) and _is_mostly_clear(trusted)):
        return None
    marks_ns = statistics.median(own.middle_ns - own.ns for own in trusted if own.is_clear)
    reported = [max(own.ns - overhead_ns, 1) for own in readings]
    seen = [max((own.middle_ns - marks_ns if own.is_clear else own.ns) - overhead_ns, 1) for own in readings]
    ratios = [own_seen / own_reported for own_seen, own_reported in zip(seen, reported, strict=True)]
    # The score is a median over pairs of replays, so false samples count as they would count there.
    ratio = statistics.median(math.sqrt(a * b) for a, b in zip(ratios[::2], ratios[1::2], strict=False))
    seen_ns = statistics.median(seen)
    if abs(seen_ns - seen_ns / ratio) > MOST_HIDDEN_SHARE * seen_ns + jitter_ns:
        message = f"a replay took {seen_ns / 1000:.2f} us, and its process reported {seen_ns / ratio / 1000:.2f}"
        raise Violation("parent's clock", message)
    return seen_ns - seen_ns / ratio
