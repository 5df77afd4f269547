"""An audit as a terminal shows it: a row for each entry, the exceptions, and one verdict."""

import textwrap
from collections.abc import Iterator, Sequence

from kernelproof.archive.audit import Audit
from kernelproof.archive.links import Link
from kernelproof.archive.teams import DEFAULT_TEAM
from kernelproof.report.claims import claims_table
from kernelproof.report.tables import Table, counted
from kernelproof.report.view import NO_PEER, EntryView

WIDTH = 120


def archive_line(where: str, found: Audit) -> str:
    if found.is_empty:
        return f"Archive: {where} (no entries)"
    teams = {e.result.team for e in found.evidence}
    credit = f" by {min(teams)}" if len(teams) == 1 and DEFAULT_TEAM not in teams else ""  # several are in the rows
    formats = sorted({e.result.format_version for e in found.evidence})
    layout = f"format {' and '.join(map(str, formats))}" if formats else "as the challenge's teams published them"
    return f"Archive: {where} ({counted(len(found.claims), 'entry', 'entries')}{credit}, {layout})"


def entry_table(views: Sequence[EntryView], with_teams: bool) -> Table:
    if claims := claims_table(views):
        return claims
    rows = [
        [
            view.label if with_teams or not view.claim.place else f"{view.claim.board} ({view.claim.track.name})",
            f"{view.lead.ratio:5.2f}x{view.marks}",
            view.lead.over,
            str(view.peer or NO_PEER),
            view.reruns,
            view.status,
        ]
        for view in views
    ]
    return Table(["Entry", "Speedup", "Over", "Over the strongest peer", "Reruns", "Status"], rows)


def _wrapped(text: str, indent: str, first_indent: str | None = None) -> list[str]:
    wrapper = textwrap.TextWrapper(
        WIDTH, first_indent or indent, indent, break_long_words=False, break_on_hyphens=False
    )
    return wrapper.wrap(text)


def chain_lines(links: Sequence[Link]) -> Iterator[str]:
    """A link that is about stored records says that they are intact, and then what each of them shows."""
    for label in dict.fromkeys(link.label for link in links):
        yield label
        for link in (link for link in links if link.label == label):
            start = f"  {link.link:<13} {link.status:<11} "
            about = f"{counted(len(link.parts), 'stored record')}, intact:" if link.parts else link.detail
            yield from _wrapped(about, " " * len(start), start)
            for part in link.parts:
                yield from _wrapped(part, " " * 8, "      - ")
