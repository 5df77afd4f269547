"""The generated tables of an archive's READMEs and of its page of results."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

from kernelproof.archive.evidence import Evidence
from kernelproof.plugin.board import CHALLENGE
from kernelproof.report.markdown import as_markdown, markdown_table, text_table
from kernelproof.report.problem_notes import problem_notes
from kernelproof.report.rivals import rivals
from kernelproof.report.tables import Table, borrowing_summary, case_table, percent
from kernelproof.report.view import NO_PEER, EntryView, Lead, by_suite_and_track, has_teams
from kernelproof.rules.protocols.table import protocol_of
from kernelproof.rules.result import UNOFFICIAL

CAUTIOUS_NOTE = "The cautious score is less than was measured, because the baseline ran slower here than officially."


def _link(view: EntryView, text: str, page: Path) -> str:
    """To the entry's README, from a page at the archive's top or in its `docs/`."""
    if not (e := view.claim.evidence):
        return as_markdown(text)
    up = "../" * (len(page.relative_to(e.entry.root).parts) - 1)
    return f"[{as_markdown(text)}]({up}{quote(e.entry.readme.relative_to(e.entry.root).as_posix())})"


def _bold(lead: Lead) -> str:
    return f"**{lead.ratio:.2f}x** {as_markdown(lead.over)}"


def _interval(view: EntryView) -> str:
    return "{:.2f} to {:.2f}".format(*view.interval)


def _status(view: EntryView) -> str:
    return "**disputed**" if view.status == "disputed" else view.status


def is_headline(view: EntryView) -> bool:
    """The archive's own entry on one of the challenge's boards."""
    return view.claim.suite == CHALLENGE and not view.claim.place


def challenge_table(views: Sequence[EntryView], page: Path) -> str:
    if not (own := list(filter(is_headline, views))):
        return ""
    rows = [
        [
            _link(view, view.title, page),
            f"**{view.lead.ratio:.2f}x**",
            *(f"{speedup:.2f}x" for _, speedup in view.rivals),
            as_markdown(str(view.peer or NO_PEER)),
            as_markdown(view.reruns),
            _status(view),
        ]
        for view in own
    ]
    header = [
        "Board",
        "Ours",
        *(rival.name for rival in rivals()),
        "Ours over a newer rival, where it runs",
        "Reruns that agree",
        "Status",
    ]
    over = as_markdown(" or ".join(dict.fromkeys(view.lead.over for view in own)))
    caption = (
        f"Speedups over {over} on an H200. First place and the best team with public source were judged officially."
        " Ours are self-judged, scaled down where our baseline ran slower, and only roughly comparable."
    )
    return f"{markdown_table(Table(header, rows), text_columns=len(header))}\n\n{caption}"


def _results_table(views: Sequence[EntryView], page: Path, with_teams: bool) -> str:
    header = [
        "Board",
        *["Rank", "Team"] * with_teams,
        "Over the strongest peer, or else the baseline",
        "Over the baseline (95% interval)",
    ]
    rows = [
        [
            _link(view, view.claim.board, page),
            *[view.rank or "1", as_markdown(view.claim.result.team)] * with_teams,
            _bold(view.strongest),
            f"{as_markdown(str(view.lead))} ({_interval(view)})",
            as_markdown(view.reruns),
            _status(view),
        ]
        for view in views
    ]
    return markdown_table(Table([*header, "Reruns", "Status"], rows), text_columns=len(header) + 2)


def other_results(views: Sequence[EntryView], page: Path) -> str:
    """Every table of entries but one that would only repeat the challenge's."""
    groups = {
        heading: group for heading, group in by_suite_and_track(views).items() if not all(map(is_headline, group))
    }
    parts = [
        f"### {as_markdown(heading)}\n\n{_results_table(group, page, has_teams(views))}"
        for heading, group in groups.items()
    ]
    if any(view.rank for view in views):
        parts.append("Entries whose intervals overlap tie. Only those of one version of a board are ranked together.")
    return "\n\n".join(parts)


def archive_figures(views: Sequence[EntryView], page: Path) -> str:
    return "\n\n".join(filter(None, [challenge_table(views, page), other_results(views, page)]))


def _entry_sentences(view: EntryView, e: Evidence) -> Iterator[str | None]:
    result, run, search = e.result, e.run, e.result.search
    yield f"{_bold(view.lead)} (95% interval {_interval(view)})" + (f", and {_bold(view.peer)}." if view.peer else ".")
    yield f"Status: {_status(view)}. Reruns that reproduce it: {as_markdown(view.reruns)}."
    yield ""
    protocol = protocol_of(result.protocol).title
    yield f"Self-judged on {as_markdown(e.track.title)} under {protocol}, on {result.finished_at[:10]}."
    if view.is_cautious:
        yield f"{CAUTIOUS_NOTE} The measured speedup is {result.speedup:.3f}x."
    official = "the board has no official one"
    if result.judged_by != UNOFFICIAL:
        official = f"the official one is {result.baseline_us:.1f} us"
    yield f"The baseline's total was {result.measured_baseline_us:.1f} us, and {official}."
    yield result.baseline_note and f"A note on the baseline: {as_markdown(result.baseline_note)}"
    if result.share_of_floor:
        yield f"The score is {result.score_us:.1f} us, at {percent(result.share_of_floor)} of the hardware's limit."
    if run.summary.time_saved:
        yield f"It saves {run.summary.time_saved:.1%} of the baseline's time."
    if search and search.runs == 1:
        yield "This was the code's first full run."
    elif search:
        spread = f"from {search.least:.3f}x to {search.most:.3f}x, with a median of {search.median:.3f}x"
        yield f"The code had had {search.runs} full runs. {search.scored} got a score, {spread}."
        if search.disturbed:
            yield f"The judge had marked {search.disturbed} of those as disturbed, which cannot be published."
    yield as_markdown(borrowing_summary(run) or "") or None
    yield from map(as_markdown, problem_notes(e.board))
    yield from (f"Warning: {as_markdown(doubt)}." for doubt in run.doubts)


def board_figures(view: EntryView, e: Evidence) -> str:
    sentences = (sentence for sentence in _entry_sentences(view, e) if sentence is not None)
    return "\n".join([*sentences, "", text_table(case_table(e.run))])
