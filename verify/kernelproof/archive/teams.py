"""Which team a run is published for, and where its entry lies."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from kernelproof.archive.evidence import Evidence
from kernelproof.archive.layout import Entry, place_of
from kernelproof.errors import InputError
from kernelproof.records.board import BoardRecord
from kernelproof.records.tracks import Track
from kernelproof.solution.sources import MANIFEST, Solution

DEFAULT_TEAM = "kernelproof"


def chosen_team(given: str | None, solution: Solution, board: BoardRecord, evidence: Sequence[Evidence]) -> str:
    if given and solution.team not in (None, given):
        raise InputError(f"--team is {given}, but the solution's {MANIFEST} names {solution.team}")
    on_board, teams = [e for e in evidence if e.board.name == board.name], {e.result.team for e in evidence}
    usual = itertools.chain(
        (e for e in on_board if e.publishes(solution)),
        (e for e in (*on_board, *evidence) if not e.entry.place),
        evidence if len(teams) == 1 else (),
    )
    return given or solution.team or next((e.result.team for e in usual), DEFAULT_TEAM)


def entry_for(root: Path, board: BoardRecord, track: Track, team: str, evidence: Sequence[Evidence]) -> Entry:
    """The team's own if it has one. The short paths are for the teams that have some already, or else the first."""
    on_board = [e for e in evidence if e.board.name == board.name]
    for e in on_board:
        if (e.track, e.result.team) == (track, team):
            return e.entry
    for e in evidence:
        if e.result.team != team and e.result.team.casefold().split() == team.casefold().split():
            raise InputError(f'the archive has a team "{e.result.team}", which "{team}" could be taken for')
    owners = {e.result.team for e in evidence if not e.entry.place}
    is_free = track == board.first_track and all(e.entry.place for e in on_board)
    return Entry(root, board.name, None if is_free and (team in owners or not owners) else place_of(track.name, team))
