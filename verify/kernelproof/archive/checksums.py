"""`SHA256SUMS`, in the form that `sha256sum -c` reads."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from kernelproof.archive.layout import CHECKSUMS, COVERED_FOLDERS, SETTINGS, covered_files
from kernelproof.errors import InputError
from kernelproof.records.files import read_bytes, read_text, sha256, text_digest

FINDERS_NOTES = ".DS_Store"
PROSE = (".md", ".svg", ".png", ".jpg", ".jpeg", ".gif")
GNU_LINE = re.compile(r"(?P<digest>[0-9a-fA-F]{64})(?: [ *]|[ \t])(?P<name>.+)")
BSD_LINE = re.compile(r"SHA256 ?\((?P<name>.+)\) ?= (?P<digest>[0-9a-fA-F]{64})")
CONFLICT_MARK = re.compile(r"<{7}|\|{7}|={7}|>{7}")
AFTER_A_MERGE = "after a git merge, run `kernelproof renew`"


def _is_not_evidence(name: str) -> bool:
    """Prose and pictures, the bytecode that imports leave beside a submission, and the notes of macOS."""
    *folders, file = name.split("/")
    is_bytecode = file.endswith(".pyc") and "__pycache__" in folders
    is_prose = file.lower().endswith(PROSE) and ("solution" not in folders or file.lower().endswith(".md"))
    return is_bytecode or is_prose or file == FINDERS_NOTES


def is_covered(name: str) -> bool:
    return name.partition("/")[0] in (*COVERED_FOLDERS, SETTINGS) and not _is_not_evidence(name)


def archive_owning(path: Path) -> Path | None:
    """The archive in which only `publish` may write this file or folder, by whatever links it is reached."""
    real = Path(os.path.realpath(path))
    for root in real.parents:
        name = real.relative_to(root).as_posix()
        is_owned = name.partition("/")[0] in (*COVERED_FOLDERS, SETTINGS, CHECKSUMS, "README.md")
        if is_owned and (root / CHECKSUMS).is_file():
            return root
    return None


def on_disk(root: Path) -> dict[str, str]:
    named = {path.relative_to(root).as_posix(): path for path in covered_files(root)}
    return {name: sha256(read_bytes(path)) for name, path in named.items() if is_covered(name)}


def lines(root: Path, past_conflicts: bool = False) -> Iterator[tuple[int, str, str]]:
    """Each one's number, name and digest."""
    for number, line in enumerate(read_text(root / CHECKSUMS).splitlines(), 1):
        if not (line := line.strip()) or line.startswith("#"):
            continue
        if CONFLICT_MARK.match(line):
            if past_conflicts:
                continue
            raise InputError(f"{root / CHECKSUMS}: line {number} marks a conflict; {AFTER_A_MERGE}")
        if not (match := GNU_LINE.fullmatch(line) or BSD_LINE.fullmatch(line)):
            raise InputError(f"{root / CHECKSUMS}: line {number} is not a SHA-256 and a file name")
        yield number, match["name"].replace("\\", "/").removeprefix("./"), match["digest"].lower()


def listed(root: Path) -> dict[str, str]:
    digests: dict[str, str] = {}
    for number, name, digest in lines(root):
        if digests.setdefault(name, digest) != digest:
            raise InputError(
                f"{root / CHECKSUMS}: line {number} lists {name} again with another checksum; {AFTER_A_MERGE}"
            )
    return digests


def mismatch(name: str, content: bytes, digest: str) -> str:
    if text_digest(content) == digest:
        return f"{name} has had its line ends converted to CRLF, probably by git; clone with core.autocrlf=false"
    return f"{name} does not match its checksum"


def faults(root: Path) -> dict[str, str]:
    """By the file's name. Lists from before format 3 have lines for prose, which no longer count."""
    found, expected = on_disk(root), {name: own for name, own in listed(root).items() if not _is_not_evidence(name)}
    changed = [name for name in expected if found.get(name) not in (None, expected[name])]
    return (
        {name: f"{name} is listed but missing" for name in expected if name not in found}
        | {name: f"{name} is not listed in {CHECKSUMS}" for name in sorted(found) if name not in expected}
        | {name: mismatch(name, read_bytes(root / name), expected[name]) for name in changed}
    )


def render(digests: Mapping[str, str]) -> bytes:
    return "".join(f"{digests[name]}  {name}\n" for name in sorted(digests)).encode()
