"""The generated figures in an archive's READMEs."""

from collections.abc import Sequence
from urllib.parse import quote

from kernelproof.archive.disputes import is_disputed
from kernelproof.archive.evidence import Evidence
from kernelproof.records.result import Result
from kernelproof.records.tracks import H200, Track
from kernelproof.report.markdown import as_markdown, markdown_table, text_table
from kernelproof.report.tables import Table, borrowing_summary, case_table, peer_summary, percent
from kernelproof.rules.protocols.table import protocol_of
from kernelproof.rules.ranking import rank_label, ranks_within
from kernelproof.rules.reruns import scored_cases
from kernelproof.rules.result import UNOFFICIAL, cautious_share


def _mark(e: Evidence) -> str:
    return " (disputed)" if is_disputed(e) else ""


def _interval(result: Result) -> str:
    return "{:.3f} to {:.3f}".format(*result.speedup_ci95)


def _official(result: Result) -> str | None:
    return None if result.judged_by == UNOFFICIAL else f"{result.baseline_us:.1f}"


def _judged_on(track: Track, protocol: str) -> str:
    return f"Self-judged on {as_markdown(track.title)} under {protocol}"


def _board_link(e: Evidence) -> str:
    return f"[{as_markdown(e.entry.board)}](boards/{quote(e.entry.board)}/README.md)"


def _nominal_table(evidence: Sequence[Evidence]) -> str:
    header = ["Board", "Speedup over the baseline", "95% interval", "Share of the floor", "Baseline (us)"]
    rows = [
        [
            _board_link(e),
            f"**{e.result.speedup:.3f}x**{_mark(e)}",
            _interval(e.result),
            percent(e.result.share_of_floor),
            f"{e.result.measured_baseline_us:.1f}",
        ]
        for e in evidence
    ]
    return markdown_table(Table(header, rows))


def _cautious_table(evidence: Sequence[Evidence]) -> str:
    header = ["Board", "Cautious speedup", "Nominal (95% interval)", "Share of the floor"]
    rows = [
        [
            _board_link(e),
            f"**{e.result.speedup * cautious_share(e.result):.2f}x**{_mark(e)}",
            f"{e.result.speedup:.3f}x ({_interval(e.result)})",
            percent(e.result.share_of_floor),
            f"{e.result.measured_baseline_us:.1f} / {_official(e.result)}",
        ]
        for e in evidence
    ]
    return markdown_table(Table([*header, "Baseline, ours / official (us)"], rows))


def _leaderboard(track: Track, evidence: Sequence[Evidence]) -> str:
    on_track = {e.entry: e for e in evidence if e.track == track}
    groups = {entry: (entry.board, scored_cases(e.run)) for entry, e in on_track.items() if not is_disputed(e)}
    ranks = ranks_within({entry: (group, on_track[entry].result.speedup_ci95) for entry, group in groups.items()})
    rows = [
        [
            as_markdown(entry.board),
            rank_label(ranks.get(entry), (rank for other, rank in ranks.items() if groups[other] == groups.get(entry))),
            f"[{as_markdown(e.result.team)}]({quote(entry.readme.relative_to(entry.root).as_posix())})",
            f"**{e.result.speedup:.3f}x**{_mark(e)}",
            _interval(e.result),
        ]
        for entry, e in sorted(
            on_track.items(), key=lambda item: (item[0].board, item[0] not in ranks, -item[1].result.speedup)
        )
    ]
    table = markdown_table(Table(["Board", "Rank", "Team", "Speedup", "95% interval"], rows), text_columns=3)
    return f"The leaderboard on {as_markdown(track.title)}, self-judged. Overlapping intervals tie.\n\n{table}"


def archive_figures(evidence: Sequence[Evidence]) -> str:
    """The archive's own entries, those with an official baseline first, and a leaderboard for each track with more."""
    own: dict[tuple[bool, Track, str], list[Evidence]] = {}
    for e in sorted((e for e in evidence if not e.entry.place), key=lambda e: not _official(e.result)):
        own.setdefault((bool(_official(e.result)), e.track, protocol_of(e.result.protocol).title), []).append(e)
    tables = [
        f"{(_cautious_table if is_official else _nominal_table)(group)}\n\n{_judged_on(track, protocol)}."
        for (is_official, track, protocol), group in own.items()
    ]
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
        f"**{result.speedup:.3f}x**{_mark(e)} {as_markdown(f'{result.baseline.name} {result.baseline.version}')}"
        f" (95% interval {_interval(result)}), a score of {result.score_us:.1f} us{floor}.",
        None if run.summary.time_saved is None else f"That saves {run.summary.time_saved:.1%} of the baseline's time.",
        f"{_judged_on(e.track, protocol_of(result.protocol).title)}, {result.finished_at[:10]}.",
        f"The baseline's total was {result.measured_baseline_us:.1f} us;"
        f" {f'the official one is {official} us ({drift:+.1%})' if official else 'the board has no official one'}.",
        result.baseline_note and f"A note on the baseline: {as_markdown(result.baseline_note)}",
        _search(result),
        *map(as_markdown, filter(None, [peer_summary(run), borrowing_summary(run)])),
    ]
    return "\n".join(filter(None, lines)) + "\n\n" + text_table(case_table(run))
