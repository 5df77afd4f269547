"""An archive's files that show its figures to people.

Publishing writes them and an audit checks them, but what they say is `report`'s business. The command hands it in.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from kernelproof.archive.evidence import Evidence
from kernelproof.archive.layout import Entry


@dataclass(frozen=True)
class Page:
    path: Path
    link: Literal["readme", "docs"]
    entry: Entry | None
    faults: Callable[[], Iterable[str]]  # the figures in it that are not the records'
    renewed: Callable[[], bytes | None]  # None where it is as it would be written
    unanswered: Callable[[], Iterable[str]] = tuple  # the figures that it asks for and no record gives


@dataclass(frozen=True)
class Archive:
    root: Path
    pages: Callable[[Path, Sequence[Evidence]], list[Page]]
