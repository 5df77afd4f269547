"""Which of an archive's files show its figures: the READMEs, pages of the docs that ask for some, and the chart."""

import functools
import html
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from kernelproof.archive.audit import claim_of
from kernelproof.archive.evidence import Evidence
from kernelproof.archive.layout import Entry, require_inside
from kernelproof.archive.pages import Page
from kernelproof.archive.teams import named_team
from kernelproof.errors import InputError
from kernelproof.records.files import read_bytes, read_text
from kernelproof.report.chart import chart
from kernelproof.report.figure_checks import (
    SubjectsOf,
    passage_faults,
    subjects_in_chart,
    subjects_in_entry,
    subjects_in_tables,
    unfounded_figures,
)
from kernelproof.report.figures import (
    Context,
    asks_for_entries,
    named_figure_faults,
    unanswered_requests,
    with_named_figures,
)
from kernelproof.report.markdown import BEGIN, BLOCK, END, FIGURE_BEGIN, as_markdown, has_sound_markers, with_figures
from kernelproof.report.readme import archive_figures, board_figures
from kernelproof.report.view import EntryView, views_of

CHART, CHART_MARK = "docs/speedups.svg", "<title>Speedup over"
UNSOUND = f"needs one `{BEGIN}` and then one `{END}`, or neither"
# The bars of other teams, whose figures no record of the archive gives.
RIVALS_BAR = re.compile(r"^(First place|Best (public source|with public source|without CUDA C\+\+))\n.*", re.MULTILINE)


def _readme(
    context: Context, entry: Entry | None, title: str, figures: Callable[[], str], subjects: SubjectsOf
) -> Page:
    path = context.path

    def text() -> str:
        return read_text(path) if path.exists() else f"# {as_markdown(title)}\n"

    def faults() -> Iterator[str]:
        if not has_sound_markers(found := text()):
            yield UNSOUND
        for passage in BLOCK.findall(found):
            yield from passage_faults(passage, figures(), subjects)
        yield from named_figure_faults(found, context)

    def renewed() -> bytes | None:
        if not has_sound_markers(found := text()):
            raise InputError(f"{path}: {UNSOUND}")
        due = with_named_figures(found, context)
        if BLOCK.search(found) or not asks_for_entries(found):
            due = with_figures(due, figures())
        return None if due == found else due.encode()

    return Page(path, "readme", entry, faults, renewed, lambda: unanswered_requests(text()))


def _doc(context: Context) -> Page:
    text = read_text(context.path)

    def renewed() -> bytes | None:
        return None if (due := with_named_figures(text, context)) == text else due.encode()

    faults = functools.partial(named_figure_faults, text, context)
    return Page(context.path, "docs", None, faults, renewed, lambda: unanswered_requests(text))


def _chart_faults(context: Context) -> Iterator[str]:
    """Its labels are a board, and then a name and a figure for each bar. The axis has no figure of a record."""
    labels = re.findall(r'<text(?! class="axis")[^>]*>([^<]*)', read_text(context.path))
    ours = RIVALS_BAR.sub("", html.unescape("\n".join(labels)))
    return unfounded_figures(ours, functools.partial(subjects_in_chart, context.evidence))


def _chart(context: Context) -> Page:
    return Page(context.path, "docs", None, lambda: _chart_faults(context), lambda: chart(context.views()))


def _has(root: Path, path: Path, mark: str) -> bool:
    """A page that asks for no figure is none of the audit's business, so its bytes need not be valid text."""
    content = read_bytes(path) if require_inside(root, path).is_file() else b""
    return mark in content.decode(json.detect_encoding(content), errors="replace")


def pages(root: Path, evidence: Sequence[Evidence]) -> list[Page]:
    if not evidence:
        return []

    @functools.cache
    def views() -> list[EntryView]:
        return views_of(list(map(claim_of, evidence)))

    def at(path: Path) -> Context:
        return Context(path, evidence, views)

    def entry_readme(e: Evidence) -> Page:
        def figures() -> str:
            return board_figures(next(view for view in views() if view.claim.evidence is e), e)

        return _readme(at(e.entry.readme), e.entry, e.label, figures, functools.partial(subjects_in_entry, e))

    top, team = root / "README.md", named_team(root) or min(evidence, key=lambda e: bool(e.entry.place)).result.team
    subjects = functools.partial(subjects_in_tables, evidence)
    return [
        *map(entry_readme, evidence),
        _readme(at(top), None, team, lambda: archive_figures(views(), top), subjects),
        *(_doc(at(path)) for path in sorted(root.glob("docs/*.md")) if _has(root, path, FIGURE_BEGIN)),
        *([_chart(at(root / CHART))] if _has(root, root / CHART, CHART_MARK) else []),
    ]
