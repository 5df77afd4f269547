"""The source of a board that is not installed. Its record holds this, so a verifier needs only the archive."""

import base64
import binascii
import re
from pathlib import Path, PurePosixPath
from typing import Self

from pydantic import model_validator

from kernelproof.records.base import Record
from kernelproof.records.files import content_digest

PLAIN_PATH = re.compile(r"\w[\w.+ -]{0,200}(/\w[\w.+ -]{0,200}){0,15}")


class Origin(Record):
    format: str  # the name of the loader that makes a board of it
    label: str  # what the author called it
    entry: str  # the file to start from, or a board's entry point
    files: dict[str, str]  # by their paths, with no byte order mark and with LF line ends
    blobs: dict[str, str] = {}  # the other files, in base64
    sizes: dict[str, str] = {}  # what `--set` gave, as Python literals

    @model_validator(mode="after")
    def _can_be_unpacked(self) -> Self:
        names = {*self.files, *self.blobs}
        for name in sorted(names):
            if not PLAIN_PATH.fullmatch(name) or any(str(parent) in names for parent in PurePosixPath(name).parents):
                raise ValueError(f'the problem has a file "{name}"; use letters, digits, _ and - in its name')
        try:
            self.contents()
        except binascii.Error:
            raise ValueError("the problem has a file that is not base64") from None
        return self

    @property
    def digest(self) -> str:
        return content_digest(self.model_dump(mode="json"))

    def contents(self) -> dict[str, bytes]:
        texts = {name: text.encode() for name, text in self.files.items()}
        return texts | {name: base64.b64decode(blob, validate=True) for name, blob in self.blobs.items()}

    def unpack(self, folder: Path) -> None:
        for name, content in self.contents().items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
