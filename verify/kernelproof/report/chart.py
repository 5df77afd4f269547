"""The chart: the challenge's boards beside their rivals, or else every entry, on one scale."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kernelproof.report.render import render
from kernelproof.report.rivals import rivals
from kernelproof.report.view import EntryView

MOST_TICKS = 8


class Bar(NamedTuple):
    name: str
    speedup: float
    interval: tuple[float, float] | None = None  # only an entry has one


def _bar(view: EntryView) -> Bar:
    return Bar(view.claim.result.team + " (disputed)" * (view.status == "disputed"), view.lead.ratio, view.interval)


def _ticks(longest: float) -> list[int]:
    """From nothing to past the longest bar, in steps of one, two or five times a power of ten."""
    power = 10 ** max(0, math.floor(math.log10(longest / MOST_TICKS)))
    step = next(step for step in (power, 2 * power, 5 * power, 10 * power) if longest <= step * MOST_TICKS)
    return list(range(0, (math.floor(longest / step) + 2) * step, step))


def chart(views: Sequence[EntryView], is_broken: bool = False) -> bytes:
    shown = [view for view in views if view.rivals] or views
    boards: dict[str, list[EntryView]] = {}
    for view in shown:
        where = "" if view.rivals else f" on {view.claim.track.title}"
        boards.setdefault(f"{view.title} ({view.claim.board}){where}", []).append(view)
    groups = {name: [*map(_bar, own), *(Bar(*rival) for rival in own[0].rivals)] for name, own in boards.items()}
    ends = [max(bar.speedup, *(bar.interval or (0,))) for bars in groups.values() for bar in bars]
    baselines = {view.lead.over for view in shown}
    return render(
        "chart.svg",
        groups=groups,
        ticks=_ticks(max([1, *ends])),
        baseline=baselines.pop() if len(baselines) == 1 else "each board's baseline",
        is_cautious=any(view.is_cautious for view in shown),
        rivals=rivals() if any(view.rivals for view in shown) else [],
        is_self_judged=all(view.claim.evidence for view in shown),
        is_broken=is_broken,
    )
