"""One link in a chain of evidence."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from kernelproof.archive.layout import entry_label


def first_of(findings: Sequence[str]) -> str:
    return findings[0] + (f" (and {len(findings) - 1} more)" if findings[1:] else "")


@dataclass(frozen=True)
class Link:
    board: str | None
    link: str
    status: Literal["holds", "broken", "no evidence"]
    detail: str
    entry: str | None = None  # "<track>/<team>", unless it is the archive's own on the board's first track
    parts: tuple[str, ...] = ()  # what each of its stored records shows, where it is about several
    team: str | None = None  # of its entry

    @classmethod
    def from_faults(cls, board: str | None, link: str, faults: Iterable[str], claim: str) -> "Link":
        found = list(faults)
        if not found:
            return cls(board, link, "holds", claim)
        return cls(board, link, "broken", first_of(found))

    @classmethod
    def of_records(cls, board: str | None, link: str, faults: Iterable[str], parts: Iterable[str]) -> "Link":
        shown = tuple(parts)
        found = cls.from_faults(board, link, faults, "; ".join(shown))
        return replace(found, parts=shown) if found.status == "holds" else found

    @property
    def label(self) -> str:
        return entry_label(self.board or "archive", self.entry, self.team)
