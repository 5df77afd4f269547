"""An archive's files as a git commit has them. Nothing is checked out, so no hook or filter of the repository runs."""

import hashlib
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from kernelproof.archive.layout import COVERED_FOLDERS
from kernelproof.errors import InputError
from kernelproof.records.files import MAX_FILE_BYTES, read_bytes


def _git(root: Path, *arguments: str) -> bytes:
    if not (program := shutil.which("git")):
        raise InputError("--since needs git, and it is not on PATH")
    done = subprocess.run([program, "-C", root, *arguments], capture_output=True)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().splitlines() or ["git has no such commit here; fetch it"]
        raise InputError(f"{root}: cannot read the commit for --since: {cause[0].removeprefix('fatal: ')}")
    return done.stdout


@dataclass(frozen=True)
class Blob:
    id: str
    size: int


@dataclass(frozen=True)
class Commit:
    root: Path
    id: str
    files: dict[str, Blob]  # under the folders that the checksums cover, by their names in the archive

    @classmethod
    def read(cls, root: Path, ref: str) -> "Commit":
        named = _git(root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}").decode().strip()
        files = {}
        for line in filter(None, _git(root, "ls-tree", "-r", "-l", "-z", named, "--", *COVERED_FOLDERS).split(b"\0")):
            facts, _, name = line.decode(errors="surrogateescape").partition("\t")
            _, kind, blob, size = facts.split()
            if kind == "blob":
                files[name] = Blob(blob, int(size))
        return cls(root, named, files)

    def where(self, name: str) -> Path:
        return Path(f"{self.id[:12]}:{name}")

    def content(self, name: str) -> bytes:
        if self.files[name].size > MAX_FILE_BYTES:
            raise InputError(f"{self.where(name)}: larger than the limit of {MAX_FILE_BYTES:,} bytes")
        return _git(self.root, "cat-file", "blob", self.files[name].id)

    def is_unchanged(self, name: str) -> bool:
        """Hashes the file as git names a blob, which spares a process for each."""
        if not (path := self.root / name).is_file():
            return False
        blob, content = self.files[name], read_bytes(path)
        algorithm = "sha1" if len(blob.id) == 40 else "sha256"
        return hashlib.new(algorithm, b"blob %d\0" % len(content) + content).hexdigest() == blob.id
