"""Runs ranked board by board. Two whose intervals overlap cannot be told apart, so they tie."""

from collections.abc import Mapping
from dataclasses import dataclass

from kernelproof.records.run import Run
from kernelproof.report.tables import Table
from kernelproof.rules.validity import disturbances


@dataclass(frozen=True)
class Place:
    board: str
    rank: int | None  # None without a score, or with a disturbed one
    file: str
    verdict: str
    speedup: float | None
    speedup_ci95: tuple[float, float] | None
    note: str | None


def _note(run: Run) -> str | None:
    return str(run.failure) if run.failure else next(disturbances(run.conditions, run.benchmarks), None)


def _ranks(intervals: Mapping[str, tuple[float, float]]) -> dict[str, int]:
    """Best first. A run ties with all above it that it overlaps, and so with those that they tie with."""
    ranks: dict[str, int] = {}
    rank, lowest = 0, float("inf")
    for position, (file, (low, high)) in enumerate(sorted(intervals.items(), key=lambda item: -item[1][1]), 1):
        rank, lowest = (rank, min(lowest, low)) if high >= lowest else (position, low)
        ranks[file] = rank
    return ranks


def leaderboard(runs: Mapping[str, Run]) -> list[Place]:
    places = []
    for board in sorted({run.problem for run in runs.values()}):
        own = {file: run for file, run in runs.items() if run.problem == board}
        ranks = _ranks(
            {f: run.summary.speedup_ci for f, run in own.items() if run.summary.speedup_ci and not _note(run)}
        )
        found = (
            Place(board, ranks.get(file), file, run.verdict, run.summary.speedup, run.summary.speedup_ci, _note(run))
            for file, run in own.items()
        )
        places += sorted(
            found, key=lambda p: (p.rank or len(own) + 1, p.verdict != "PASSED", -(p.speedup or 0), p.file)
        )
    return places


def leaderboard_table(places: list[Place]) -> Table:
    def row(place: Place) -> list[str]:
        is_tie = sum((other.board, other.rank) == (place.board, place.rank) for other in places) > 1
        rank = f"{place.rank}{'=' * is_tie}" if place.rank else "-"
        score = (
            "{:.3f}x ({:.3f} to {:.3f})".format(place.speedup, *place.speedup_ci95)
            if place.speedup and place.speedup_ci95
            else "-"
        )
        return [place.board, rank, place.file, place.verdict, score, place.note or ""]

    return Table(["Board", "Rank", "File", "Verdict", "Speedup", "Note"], list(map(row, places)))
