"""`SHA256SUMS`, in the form that `sha256sum -c` reads."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from kernelproof.archive.layout import CHECKSUMS, COVERED_FOLDERS
from kernelproof.errors import InputError
from kernelproof.records.files import read_bytes, read_text, sha256

FINDERS_NOTES = ".DS_Store"
GNU_LINE = re.compile(r"(?P<digest>[0-9a-fA-F]{64})(?: [ *]|[ \t])(?P<name>.+)")
BSD_LINE = re.compile(r"SHA256 ?\((?P<name>.+)\) ?= (?P<digest>[0-9a-fA-F]{64})")


def is_covered(name: str) -> bool:
    parts = name.split("/")
    # Installers and imports leave bytecode beside a submission, and macOS leaves its notes in any folder.
    is_litter = (name.endswith(".pyc") and "__pycache__" in parts) or parts[-1] == FINDERS_NOTES
    return parts[0] in COVERED_FOLDERS and not is_litter


def archive_owning(path: Path) -> Path | None:
    """The archive in which only `publish` may write this file or folder, by whatever links it is reached."""
    real = Path(os.path.realpath(path))
    for root in real.parents:
        name = real.relative_to(root).as_posix()
        if (is_covered(name) or name in (CHECKSUMS, "README.md")) and (root / CHECKSUMS).is_file():
            return root
    return None


def on_disk(root: Path) -> dict[str, str]:
    paths = (path for folder in COVERED_FOLDERS for path in (root / folder).rglob("*") if path.is_file())
    named = {path.relative_to(root).as_posix(): path for path in paths}
    return {name: sha256(read_bytes(path)) for name, path in named.items() if is_covered(name)}


def listed(root: Path) -> dict[str, str]:
    digests: dict[str, str] = {}
    for number, line in enumerate(read_text(root / CHECKSUMS).splitlines(), 1):
        if not (line := line.strip()) or line.startswith("#"):
            continue
        if not (match := GNU_LINE.fullmatch(line) or BSD_LINE.fullmatch(line)):
            raise InputError(f"{root / CHECKSUMS}: line {number} is not a SHA-256 and a file name")
        name, digest = match["name"].replace("\\", "/").removeprefix("./"), match["digest"].lower()
        if digests.setdefault(name, digest) != digest:
            raise InputError(f"{root / CHECKSUMS}: line {number} lists {name} again with another checksum")
    return digests


def mismatch(name: str, content: bytes, digest: str) -> str:
    if sha256(content.replace(b"\r\n", b"\n")) == digest:
        return f"{name} has had its line ends converted to CRLF, probably by git; clone with core.autocrlf=false"
    return f"{name} does not match its checksum"


def faults(root: Path) -> list[str]:
    expected, found = listed(root), on_disk(root)
    expected = {name: digest for name, digest in expected.items() if Path(name).name != FINDERS_NOTES}
    changed = [name for name in expected if found.get(name) not in (None, expected[name])]
    return [
        *(f"{name} is listed but missing" for name in expected if name not in found),
        *(f"{name} is not listed in {CHECKSUMS}" for name in sorted(found) if name not in expected),
        *(mismatch(name, read_bytes(root / name), expected[name]) for name in changed),
    ]


def render(digests: Mapping[str, str]) -> bytes:
    return "".join(f"{digests[name]}  {name}\n" for name in sorted(digests)).encode()
