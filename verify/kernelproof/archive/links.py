"""One link in a chain of evidence."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from kernelproof.archive.layout import entry_label


@dataclass(frozen=True)
class Link:
    board: str | None
    link: str
    status: Literal["holds", "broken", "no evidence"]
    detail: str
    entry: str | None = None  # "<track>/<team>", unless it is the archive's own on the board's first track

    @classmethod
    def from_faults(cls, board: str | None, link: str, faults: Iterable[str], claim: str) -> "Link":
        found = list(faults)
        if not found:
            return cls(board, link, "holds", claim)
        return cls(board, link, "broken", found[0] + (f" (and {len(found) - 1} more)" if found[1:] else ""))

    @property
    def label(self) -> str:
        return entry_label(self.board or "archive", self.entry)
