"""Which of an archive's files show its figures: the READMEs, pages of the docs that ask for some, and the chart."""

from collections.abc import Sequence
from pathlib import Path

from kernelproof.archive.audit import Audit, claim_of
from kernelproof.archive.evidence import Evidence
from kernelproof.archive.layout import Entry, require_inside
from kernelproof.archive.pages import Archive, Page
from kernelproof.archive.transaction import exclusive
from kernelproof.archive.update import renew
from kernelproof.errors import InputError
from kernelproof.records.files import read_bytes, read_text
from kernelproof.report.figures import with_named_figures
from kernelproof.report.markdown import (
    BEGIN,
    END,
    FIGURE_BEGIN,
    as_markdown,
    has_figures,
    has_sound_markers,
    trimmed,
    with_figures,
)
from kernelproof.report.overview import chart
from kernelproof.report.readme import Order, archive_figures, board_figures
from kernelproof.rules.status import Standing

CHART = "docs/speedups.svg"
WORDINGS = (True, False)  # whether the cautious score leads. The first is written, and an audit accepts either.


def _named_are_current(text: str, path: Path, evidence: Sequence[Evidence]) -> bool:
    return trimmed(with_named_figures(text, path, evidence)) == trimmed(text)


def _readme(path: Path, entry: Entry | None, title: str, wordings: Sequence[str], evidence: Sequence[Evidence]) -> Page:
    def is_current() -> bool:
        text = read_text(path)
        return any(has_figures(text, figures) for figures in wordings) and _named_are_current(text, path, evidence)

    def renewed() -> bytes:
        text = read_text(path) if path.exists() else f"# {as_markdown(title)}\n"
        if not has_sound_markers(text):
            raise InputError(f"{path}: needs one `{BEGIN}` and then one `{END}`, or neither")
        return with_figures(with_named_figures(text, path, evidence), wordings[0]).encode()

    return Page(path, "readme", entry, is_current, renewed)


def _doc(path: Path, evidence: Sequence[Evidence]) -> Page:
    text = read_text(path)
    return Page(
        path,
        "docs",
        None,
        lambda: _named_are_current(text, path, evidence),
        lambda: with_named_figures(text, path, evidence).encode(),
    )


def _chart(path: Path, evidence: Sequence[Evidence]) -> Page:
    found = Audit([], [claim_of(e, Standing()) for e in evidence], list(evidence))

    def is_current() -> bool:
        """As it is drawn today, or else as an earlier release drew it."""
        drawn = (chart(found, cautious, one_scale) for one_scale in (False, True) for cautious in WORDINGS)
        return read_text(path).encode() in drawn

    return Page(path, "docs", None, is_current, lambda: chart(found))


def _has(root: Path, path: Path, mark: str) -> bool:
    return require_inside(root, path).is_file() and mark.encode() in read_bytes(path).replace(b"\0", b"")


def pages(root: Path, evidence: Sequence[Evidence]) -> list[Page]:
    team = min(evidence, key=lambda e: bool(e.entry.place)).result.team
    found = [_readme(e.entry.readme, e.entry, e.entry.label, [board_figures(e)], evidence) for e in evidence]
    tables = [archive_figures(evidence, cautious, order) for order in Order for cautious in WORDINGS]
    found.append(_readme(root / "README.md", None, team, tables, evidence))
    if any(e.result.format_version > 1 for e in evidence):
        found += [_doc(path, evidence) for path in sorted(root.glob("docs/*.md")) if _has(root, path, FIGURE_BEGIN)]
        found += [_chart(root / CHART, evidence)] if _has(root, root / CHART, "<title>Speedup over") else []
    return found


if __name__ == "__main__":  # `make checksums`
    with exclusive(Path()):
        renew(Archive(Path(), pages))
