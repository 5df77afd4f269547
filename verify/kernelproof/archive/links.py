"""One link in a chain of evidence."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Link:
    board: str | None
    link: str
    status: Literal["holds", "broken", "no evidence"]
    detail: str

    @classmethod
    def from_faults(cls, board: str | None, link: str, faults: Iterable[str], claim: str) -> "Link":
        found = list(faults)
        if not found:
            return cls(board, link, "holds", claim)
        return cls(board, link, "broken", found[0] + (f" (and {len(found) - 1} more)" if found[1:] else ""))
