"""Which of an archive's files show its figures: the READMEs, pages of the docs that ask for some, and the chart."""

import functools
import html
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from kernelproof.archive.audit import Audit, claim_of
from kernelproof.archive.evidence import Evidence
from kernelproof.archive.layout import Entry, require_inside
from kernelproof.archive.pages import Page
from kernelproof.errors import InputError
from kernelproof.records.files import read_bytes, read_text
from kernelproof.report.figure_checks import (
    Subject,
    SubjectsOf,
    case_subject,
    entry_subject,
    passage_faults,
    unfounded_figures,
)
from kernelproof.report.figures import named_figure_faults, with_named_figures
from kernelproof.report.markdown import BEGIN, BLOCK, END, FIGURE_BEGIN, as_markdown, has_sound_markers, with_figures
from kernelproof.report.overview import CHALLENGE_SCORES, RIVAL_NAMES, chart
from kernelproof.report.readme import archive_figures, board_figures
from kernelproof.rules.status import Standing

CHART, CHART_MARK = "docs/speedups.svg", "<title>Speedup over"
UNSOUND = f"needs one `{BEGIN}` and then one `{END}`, or neither"


def _entries_named_in(evidence: Sequence[Evidence], line: str) -> list[Evidence]:
    """Those whose README it links to, or else those whose board it names."""
    linked = [e for e in evidence if f"({e.entry.readme.relative_to(e.entry.root).as_posix()})" in unquote(line)]
    return linked or [e for e in evidence if e.entry.board in re.findall(r"[\w-]+", line)]


def _subjects_in_archive(evidence: Sequence[Evidence], line: str) -> list[Subject]:
    return list(map(entry_subject, _entries_named_in(evidence, line)))


def _subjects_in_entry(e: Evidence, line: str) -> list[Subject]:
    cases = [case for case in e.run.benchmarks if line.lstrip("| ").startswith(f"{case.name} ") and "|" in line]
    return [case_subject(e.run, case) for case in cases] or [entry_subject(e)]


def _readme(
    path: Path,
    entry: Entry | None,
    title: str,
    figures: Callable[[], str],
    subjects_of: SubjectsOf,
    evidence: Sequence[Evidence],
) -> Page:
    def text() -> str:
        return read_text(path) if path.exists() else f"# {as_markdown(title)}\n"

    def faults() -> Iterator[str]:
        if not has_sound_markers(found := text()):
            yield UNSOUND
        for passage in BLOCK.findall(found):
            yield from passage_faults(passage, figures(), subjects_of)
        yield from named_figure_faults(found, path, evidence)

    def renewed() -> bytes | None:
        if not has_sound_markers(found := text()):
            raise InputError(f"{path}: {UNSOUND}")
        due = with_figures(with_named_figures(found, path, evidence), figures())
        return None if due == found else due.encode()

    return Page(path, "readme", entry, faults, renewed)


def _doc(path: Path, evidence: Sequence[Evidence]) -> Page:
    text = read_text(path)

    def renewed() -> bytes | None:
        return None if (due := with_named_figures(text, path, evidence)) == text else due.encode()

    return Page(path, "docs", None, lambda: named_figure_faults(text, path, evidence), renewed)


def _chart_faults(path: Path, evidence: Sequence[Evidence]) -> Iterator[str]:
    """Its labels are a board, and then a name and a figure for each bar. The rivals' figures are the challenge's."""
    labels = html.unescape("\n".join(re.findall(r"<text[^>]*>([^<]*)", read_text(path))))
    for scores in CHALLENGE_SCORES.values():
        for name, score in zip(RIVAL_NAMES, scores, strict=True):
            labels = labels.replace(f"{name}\n{score:.2f}x", "")
    return unfounded_figures(labels, functools.partial(_subjects_in_archive, evidence))


def _chart(path: Path, evidence: Sequence[Evidence]) -> Page:
    found = Audit([], [claim_of(e, Standing()) for e in evidence], list(evidence))
    return Page(path, "docs", None, lambda: _chart_faults(path, evidence), lambda: chart(found))


def _has(root: Path, path: Path, mark: str) -> bool:
    """A page that asks for no figure is none of the audit's business, so its bytes need not be valid text."""
    content = read_bytes(path) if require_inside(root, path).is_file() else b""
    return mark in content.decode(json.detect_encoding(content), errors="replace")


def pages(root: Path, evidence: Sequence[Evidence]) -> list[Page]:
    found = []
    for e in evidence:
        figures, subjects_of = functools.partial(board_figures, e), functools.partial(_subjects_in_entry, e)
        found.append(_readme(e.entry.readme, e.entry, e.entry.label, figures, subjects_of, evidence))
    team = min(evidence, key=lambda e: bool(e.entry.place)).result.team
    tables, subjects_of = (
        functools.partial(archive_figures, evidence),
        functools.partial(_subjects_in_archive, evidence),
    )
    found.append(_readme(root / "README.md", None, team, tables, subjects_of, evidence))
    found += [_doc(path, evidence) for path in sorted(root.glob("docs/*.md")) if _has(root, path, FIGURE_BEGIN)]
    return found + ([_chart(root / CHART, evidence)] if _has(root, root / CHART, CHART_MARK) else [])
