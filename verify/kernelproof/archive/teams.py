"""Which team a run is published for, and where its entry lies."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

from kernelproof.archive.evidence import Evidence
from kernelproof.archive.layout import SETTINGS, Entry, place_of
from kernelproof.errors import InputError
from kernelproof.records.board import BoardRecord
from kernelproof.records.files import SURROGATE, read_record
from kernelproof.records.settings import Settings
from kernelproof.records.tracks import Track
from kernelproof.solution.sources import MANIFEST, Solution

DEFAULT_TEAM = "kernelproof"


def named_team(root: Path) -> str | None:
    """The one that `init` was given."""
    return read_record(Settings, root / SETTINGS).team if (root / SETTINGS).exists() else None


def require_team_name(team: str) -> None:
    if SURROGATE.search(team):
        raise InputError("--team is not valid UTF-8")
    if not team.strip():
        raise InputError("--team is blank")


def require_distinct(team: str, others: Iterable[str]) -> None:
    for other in others:
        if other != team and other.casefold().split() == team.casefold().split():
            raise InputError(f'the archive has a team "{other}", which "{team}" could be taken for')


def chosen_team(
    root: Path, given: str | None, solution: Solution, board: BoardRecord, evidence: Sequence[Evidence]
) -> str:
    if given and solution.team not in (None, given):
        raise InputError(f"--team is {given}, but the solution's {MANIFEST} names {solution.team}")
    on_board, teams = [e for e in evidence if e.board.name == board.name], {e.result.team for e in evidence}
    usual = itertools.chain(
        (e.result.team for e in on_board if e.publishes(solution)),
        filter(None, [named_team(root)]),
        (e.result.team for e in (*on_board, *evidence) if not e.entry.place),
        teams if len(teams) == 1 else (),
    )
    return given or solution.team or next(usual, DEFAULT_TEAM)


def entry_for(root: Path, board: BoardRecord, track: Track, team: str, evidence: Sequence[Evidence]) -> Entry:
    """The team's own if it has one. Short paths are for the archive's team and those with some, or else the first."""
    on_board = [e for e in evidence if e.board.name == board.name]
    for e in on_board:
        if (e.track, e.result.team) == (track, team):
            return e.entry
    named = set(filter(None, [named_team(root)]))
    require_distinct(team, [*named, *(e.result.team for e in evidence)])
    owners = named | {e.result.team for e in evidence if not e.entry.place}
    is_free = track == board.first_track and all(e.entry.place for e in on_board)
    return Entry(root, board.name, None if is_free and (team in owners or not owners) else place_of(track.name, team))
