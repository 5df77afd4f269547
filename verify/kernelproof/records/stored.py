"""A record as a file holds it."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic

from kernelproof.records.files import Model, content_digest, read_json, validate


@dataclass(frozen=True)
class Stored(Generic[Model]):
    path: Path
    document: dict[str, Any]  # as it was written, which is what digests and signatures cover
    record: Model

    @functools.cached_property
    def digest(self) -> str:
        return content_digest(self.document)


def read_stored(model: type[Model], path: Path) -> Stored[Model]:
    return Stored(path, document := read_json(path), validate(model, document, path))
