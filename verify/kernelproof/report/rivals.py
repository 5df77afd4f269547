"""Other teams' scores, which the challenge's own judge measured on its machines. `rivals.json` has their sources."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Rival:
    name: str
    source: str
    date: str
    note: str
    speedups: dict[str, float]  # by board

    @property
    def credit(self) -> str:
        return f"{self.name} is from {self.source} ({self.date}). {self.note}"


@functools.cache
def rivals() -> list[Rival]:
    return [Rival(**fields) for fields in json.loads(Path(__file__).with_name("rivals.json").read_bytes())]
