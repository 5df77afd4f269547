"""An archive's files as a git commit has them. Nothing is checked out, so no hook or filter of the repository runs."""

import hashlib
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from kernelproof.archive.layout import COVERED_FOLDERS
from kernelproof.errors import InputError
from kernelproof.records.files import MAX_FILE_BYTES, read_bytes

# A repository's settings can name a command that fetches a missing object, and can put one object in another's place.
ONLY_STORED_OBJECTS = {"GIT_ALLOW_PROTOCOL": "", "GIT_NO_LAZY_FETCH": "1", "GIT_NO_REPLACE_OBJECTS": "1"}


def _git(root: Path, *arguments: str) -> bytes:
    if not (program := shutil.which("git")):
        raise InputError("--since needs git, and it is not on PATH")
    done = subprocess.run([program, "-C", root, *arguments], capture_output=True, env=os.environ | ONLY_STORED_OBJECTS)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().splitlines() or ["git has no such commit here; fetch it"]
        raise InputError(f"{root}: cannot read the commit for --since: {cause[0].removeprefix('fatal: ')}")
    return done.stdout


@dataclass(frozen=True)
class Commit:
    root: Path
    id: str
    files: dict[str, str]  # the blob of each file under boards/ and results/, by its name in the archive

    @classmethod
    def read(cls, root: Path, ref: str) -> "Commit":
        named = _git(root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}").decode().strip()
        files = {}
        for line in filter(None, _git(root, "ls-tree", "-r", "-z", named, "--", *COVERED_FOLDERS).split(b"\0")):
            facts, _, name = line.decode(errors="surrogateescape").partition("\t")
            _, kind, blob = facts.split()
            if kind == "blob":
                files[name] = blob
        return cls(root, named, files)

    def where(self, name: str) -> Path:
        return Path(f"{self.id[:12]}:{name}")

    def content(self, name: str) -> bytes:
        if int(_git(self.root, "cat-file", "-s", self.files[name])) > MAX_FILE_BYTES:
            raise InputError(f"{self.where(name)}: larger than the limit of {MAX_FILE_BYTES:,} bytes")
        return _git(self.root, "cat-file", "blob", self.files[name])

    def is_unchanged(self, name: str) -> bool:
        """Hashes the file as git names a blob, which spares a process for each."""
        if not (path := self.root / name).is_file():
            return False
        blob, content = self.files[name], read_bytes(path)
        algorithm = "sha1" if len(blob) == 40 else "sha256"
        return hashlib.new(algorithm, b"blob %d\0" % len(content) + content).hexdigest() == blob
