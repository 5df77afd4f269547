"""Two scores whose intervals overlap cannot be told apart, so they tie."""

from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

Key = TypeVar("Key")


def ranks_of(intervals: Mapping[Key, tuple[float, float]]) -> dict[Key, int]:
    """Best first. One ties with all above it that it overlaps, and so with those that they tie with."""
    ranks: dict[Key, int] = {}
    rank, lowest = 0, float("inf")
    for position, (key, (low, high)) in enumerate(sorted(intervals.items(), key=lambda item: -item[1][1]), 1):
        rank, lowest = (rank, min(lowest, low)) if high >= lowest else (position, low)
        ranks[key] = rank
    return ranks


def ranks_within(scores: Mapping[Key, tuple[Hashable, tuple[float, float]]]) -> dict[Key, int]:
    """Each score is its group, which is a board on a track, and its interval."""
    groups: dict[Hashable, dict[Key, tuple[float, float]]] = {}
    for key, (group, interval) in scores.items():
        groups.setdefault(group, {})[key] = interval
    return {key: rank for group in groups.values() for key, rank in ranks_of(group).items()}


def rank_label(rank: int | None, group: Iterable[int | None]) -> str:
    """A rank that is shared within the group is marked."""
    return f"{rank}{'=' * (list(group).count(rank) > 1)}" if rank else "-"
