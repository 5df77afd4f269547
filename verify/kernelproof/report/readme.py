"""The generated figures in an archive's READMEs.

Audits regenerate this text and compare it, so its wording is part of the record format. A wording that archives
have been written in must stay among those that an audit accepts.
"""

from collections.abc import Sequence
from enum import Enum, auto
from urllib.parse import quote

from kernelproof.archive.evidence import Evidence
from kernelproof.records.result import Result
from kernelproof.records.tracks import H200, Track
from kernelproof.report.markdown import as_cell, as_markdown, markdown_table
from kernelproof.report.tables import Table, borrowing_summary, case_table, peer_summary, percent
from kernelproof.rules.protocols.table import protocol_of
from kernelproof.rules.ranking import rank_label, ranks_within
from kernelproof.rules.result import UNOFFICIAL, cautious_share


class Order(Enum):
    """Of the tables of an archive's own entries. The first is written, and an audit accepts any."""

    OFFICIAL_APART = auto()  # the boards with an official baseline come first, in tables that have no others
    OFFICIAL_FIRST = auto()  # a table for each track and protocol, and first those that have such a board
    NAMES = auto()


def _interval(result: Result) -> str:
    return "{:.3f} to {:.3f}".format(*result.speedup_ci95)


def _official(result: Result) -> str | None:
    return None if result.judged_by == UNOFFICIAL else f"{result.baseline_us:.1f}"


def _judged_on(track: Track, protocol: str) -> str:
    return f"Self-judged on {as_cell(track.title)} under {protocol}"


def _nominal_table(results: Sequence[Result]) -> str:
    header = [
        "Board",
        f"Speedup over {'SGLang' if all(map(_official, results)) else 'the baseline'}",
        "95% interval",
        "Share of the floor",
        "Baseline, ours / official (us)",
    ]
    rows = [
        [
            f"[{result.problem}](boards/{result.problem}/README.md)",
            f"**{result.speedup:.3f}x**",
            _interval(result),
            percent(result.share_of_floor),
            f"{result.measured_baseline_us:.1f} / {_official(result) or '-'}",
        ]
        for result in results
    ]
    return markdown_table(Table(header, rows))


def _cautious_table(results: Sequence[Result]) -> str:
    header = ["Board", "Cautious speedup", "Nominal (95% interval)", "Share of the floor"]
    rows = [
        [
            f"[{result.problem}](boards/{result.problem}/README.md)",
            f"**{result.speedup * cautious_share(result):.2f}x**",
            f"{result.speedup:.3f}x ({_interval(result)})",
            percent(result.share_of_floor),
            f"{result.measured_baseline_us:.1f} / {_official(result)}",
        ]
        for result in results
    ]
    return markdown_table(Table([*header, "Baseline, ours / official (us)"], rows))


def _own_table(results: Sequence[Result], cautious: bool) -> str:
    return _cautious_table(results) if cautious and all(map(_official, results)) else _nominal_table(results)


def _leaderboard(track: Track, evidence: Sequence[Evidence]) -> str:
    on_track = {e.entry: e for e in evidence if e.track == track}
    ranks = ranks_within({entry: (entry.board, e.result.speedup_ci95) for entry, e in on_track.items()})
    rows = [
        [
            entry.board,
            rank_label(ranks[entry], (rank for other, rank in ranks.items() if other.board == entry.board)),
            f"[{as_cell(e.result.team)}]({quote(entry.readme.relative_to(entry.root).as_posix())})",
            f"**{e.result.speedup:.3f}x**",
            _interval(e.result),
        ]
        for entry, e in sorted(on_track.items(), key=lambda item: (item[0].board, -item[1].result.speedup))
    ]
    table = markdown_table(Table(["Board", "Rank", "Team", "Speedup", "95% interval"], rows), text_columns=3)
    return f"The leaderboard on {as_cell(track.title)}, self-judged. Overlapping intervals tie.\n\n{table}"


def archive_figures(evidence: Sequence[Evidence], cautious: bool, order: Order) -> str:
    """The archive's own entries, and then a leaderboard for each track that has any other."""
    own: dict[tuple[Track, str, bool], list[Result]] = {}
    for e in (e for e in evidence if not e.entry.place):
        is_apart = order is Order.OFFICIAL_APART and bool(_official(e.result))
        own.setdefault((e.track, protocol_of(e.result.protocol).title, is_apart), []).append(e.result)
    groups = sorted(own.items(), key=lambda group: order is not Order.NAMES and not any(map(_official, group[1])))
    tables = [f"{_own_table(results, cautious)}\n\n{_judged_on(*how[:2])}." for how, results in groups]
    tracks = sorted({e.track for e in evidence if e.entry.place}, key=lambda track: (track != H200, track.name))
    return "\n\n".join([*tables, *(_leaderboard(track, evidence) for track in tracks)])


def _search(result: Result) -> str | None:
    if not (search := result.search):
        return None
    if search.runs == 1:
        return "This was the code's first full run."
    spread = f"from {search.least:.3f}x to {search.most:.3f}x, with a median of {search.median:.3f}x"
    return f"The code had had {search.runs} full runs. {search.scored} got a score, {spread}."


def board_figures(e: Evidence) -> str:
    result, run = e.result, e.run
    drift, official = result.measured_baseline_us / result.baseline_us - 1, _official(result)
    floor = f" and {percent(result.share_of_floor)} of the floor" if result.share_of_floor is not None else ""
    lines = [
        f"**{result.speedup:.3f}x** {result.baseline.name} {result.baseline.version}"
        f" (95% interval {_interval(result)}), a score of {result.score_us:.1f} us{floor}.",
        None if run.summary.time_saved is None else f"That saves {run.summary.time_saved:.1%} of the baseline's time.",
        f"{_judged_on(e.track, protocol_of(result.protocol).title)}, {result.finished_at[:10]}.",
        f"The baseline's total was {result.measured_baseline_us:.1f} us;"
        f" {f'the official one is {official} us ({drift:+.1%})' if official else 'the board has no official one'}.",
        result.baseline_note,
        _search(result),
        peer_summary(run),
        borrowing_summary(run),
    ]
    return as_markdown("\n".join(filter(None, lines)) + "\n\n" + markdown_table(case_table(run)))
