"""An archive at a glance: one self-contained page, and its main chart as a picture."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kernelproof.archive.audit import Audit, Claim
from kernelproof.archive.disputes import disputes_of
from kernelproof.records.run import Benchmark
from kernelproof.records.tracks import H200, Track
from kernelproof.report.render import render
from kernelproof.rules.ranking import rank_label, ranks_of
from kernelproof.rules.result import cautious_share


class Rivals(NamedTuple):
    """Speedups that the challenge's own judge measured, on its machines."""

    without_cuda: float
    with_source: float
    winner: float


RIVAL_NAMES = ("Best without CUDA C++", "Best with public source", "First place")
CHALLENGE_SCORES = {
    "muse_attention_decode": Rivals(2.34, 2.97, 3.34),
    "muse_bf16_proj": Rivals(1.31, 1.62, 1.73),
    "muse_decode_layer": Rivals(1.74, 2.41, 2.61),
    "muse_moe_w4a16": Rivals(1.83, 2.63, 2.84),
}


class Spread(NamedTuple):
    """Of one side's samples, in microseconds and less the replay's fixed cost."""

    least: float
    lower_quartile: float
    upper_quartile: float
    most: float


def _spread(samples: Sequence[float], benchmark: Benchmark) -> Spread | None:
    if not samples:
        return None
    microseconds = (np.array(samples, dtype=float) - benchmark.replay_overhead.overhead_ns) / 1000
    return Spread(*np.percentile(microseconds, [0, 25, 75, 100]).tolist())


@dataclass(frozen=True)
class CaseView:
    name: str
    speedup: float | None
    bars: list[tuple[str, float, Spread | None]]  # whose time, how many microseconds, and its samples

    @classmethod
    def of(cls, b: Benchmark) -> "CaseView":
        bars = [
            ("baseline", b.baseline_ns, _spread(b.baseline_runs_ns, b)),
            ("kernel", b.median_ns, _spread(b.runs_ns, b)),
            ("floor", b.speed_of_light_ns, None),
        ]
        return cls(b.name, b.speedup, [(side, ns / 1000, spread) for side, ns, spread in bars if ns])

    @property
    def longest(self) -> float:
        """The end of the scale, which one slow sample must not stretch."""
        return 1.2 * max(max(time, spread.upper_quartile if spread else 0) for _, time, spread in self.bars)


@dataclass(frozen=True)
class Ranking:
    """One board on one track."""

    board: str
    track: Track
    rows: list[tuple[str, Claim]]  # each entry after its rank, the quickest first

    @property
    def name(self) -> str:
        return self.board if self.track == H200 else f"{self.board} on {self.track.title}"

    @property
    def rivals(self) -> list[tuple[str, float]]:
        return list(zip(RIVAL_NAMES, CHALLENGE_SCORES.get(self.board, ()), strict=False)) if self.track == H200 else []

    def share(self, claim: Claim) -> float:
        """Of its speedup, that the entry's bar shows."""
        return cautious_share(claim.result) if self.rivals else 1


def _ranking(claims: list[Claim]) -> Ranking:
    """An entry that is disputed or broken has no rank."""
    claims = sorted(claims, key=lambda claim: -claim.result.speedup)
    ranks = ranks_of({i: own.result.speedup_ci95 for i, own in enumerate(claims) if "candidate" in own.standing.earned})
    labels = [rank_label(ranks.get(i), ranks.values()) if claims[1:] else "" for i in range(len(claims))]
    return Ranking(claims[0].result.problem, claims[0].track, list(zip(labels, claims, strict=True)))


def _widest(rankings: Sequence[Ranking]) -> float:
    ours = [claim.result.speedup_ci95[1] for own in rankings for _, claim in own.rows]
    return max([1.0, *ours, *(score for own in rankings for _, score in own.rivals)])


def _render(template: str, found: Audit) -> bytes:
    """The challenge's boards keep their scale beside boards with far larger speedups."""
    groups: dict[tuple[bool, str, str], list[Claim]] = {}
    for claim in found.claims:
        groups.setdefault((claim.track != H200, claim.track.name, claim.result.problem), []).append(claim)
    rankings = [_ranking(groups[key]) for key in sorted(groups)]
    widest, challenge_widest = _widest(rankings), _widest([own for own in rankings if own.rivals])
    return render(
        template,
        audit=found,
        rankings=rankings,
        baseline="SGLang" if all(e.board.baseline_us for e in found.evidence) else "the baseline",
        is_cautious=any(own.share(claim) < 1 for own in rankings for _, claim in own.rows),
        scale_of=lambda ranking: challenge_widest if ranking.rivals else widest,
        has_two_scales=challenge_widest < widest and any(own.rivals for own in rankings),
        disputes_of=disputes_of,
        case_view=CaseView.of,
    )


def page(found: Audit) -> bytes:
    return _render("page.html", found)


def chart(found: Audit) -> bytes:
    return _render("chart.svg", found)
