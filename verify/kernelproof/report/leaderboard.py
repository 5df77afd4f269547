"""A batch's runs, ranked within each board and track."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from kernelproof.records.run import Run
from kernelproof.report.tables import Table
from kernelproof.rules.disturbances import disturbances
from kernelproof.rules.ranking import rank_label, ranks_within


@dataclass(frozen=True)
class Place:
    board: str
    rank: int | None  # None without a score, or with a disturbed one
    file: str
    verdict: str
    speedup: float | None
    speedup_ci95: tuple[float, float] | None
    note: str | None
    track: str | None


def _note(run: Run) -> str | None:
    return str(run.failure) if run.failure else next(disturbances(run), None)


def leaderboard(runs: Mapping[str, Run]) -> list[Place]:
    places = [
        Place(
            run.problem,
            None,
            file,
            run.verdict,
            run.summary.speedup,
            run.summary.speedup_ci,
            _note(run),
            run.track.name if run.track else None,
        )
        for file, run in runs.items()
    ]
    ranks = ranks_within({p: ((p.board, p.track), p.speedup_ci95) for p in places if p.speedup_ci95 and not p.note})
    return sorted(
        (dataclasses.replace(place, rank=ranks.get(place)) for place in places),
        key=lambda p: (
            p.board,
            not p.rank,
            p.rank and (p.track, p.rank),
            p.verdict != "PASSED",
            -(p.speedup or 0),
            p.file,
        ),
    )


def leaderboard_table(places: list[Place]) -> Table:
    def row(place: Place) -> list[str]:
        rivals = [other.rank for other in places if (other.board, other.track) == (place.board, place.track)]
        score = (
            "{:.3f}x ({:.3f} to {:.3f})".format(place.speedup, *place.speedup_ci95)
            if place.speedup and place.speedup_ci95
            else "-"
        )
        return [
            place.board,
            rank_label(place.rank, rivals),
            place.file,
            place.track or "-",
            place.verdict,
            score,
            place.note or "",
        ]

    return Table(["Board", "Rank", "File", "Track", "Verdict", "Speedup", "Note"], list(map(row, places)))
