"""Looks for files by their SHA-256 in a repository's git history, and runs nothing of that repository's.

A repository's configuration can name programs for git to run: hooks, filters, a pager, a command that fetches a missing
object. So git runs in an empty repository of ours that borrows only the stranger's objects, and never sees the rest.
"""

import io
import os
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from kernelproof.archive.layout import require_inside
from kernelproof.errors import InputError
from kernelproof.records.files import read_bytes, sha256
from kernelproof.solution.sources import MOST_BYTES

MOST_COMMITS = 5_000
MOST_OUTPUT_BYTES = 200_000_000
TIME_LIMIT_S = 10
LISTED_OBJECT = re.compile(rb"^([0-9a-f]{40}) (blob|commit) (\d+)$", re.MULTILINE)
COMMIT_OR_CHANGE = re.compile(rb"commit ([0-9a-f]{40})\0|:\d+ \d+ [0-9a-f]{40} ([0-9a-f]{40}) \w\0([^\0]*)\0")


@dataclass(frozen=True)
class Version:
    commit: str
    name: str
    content: bytes


@dataclass
class History:
    versions: dict[str, Version] = field(default_factory=dict)  # by their SHA-256
    gap: str | None = None  # why some or all of it was not searched


@dataclass
class _Git:
    home: Path  # the empty repository
    objects: Path
    deadline: float
    gap: str | None = None

    def __call__(self, *arguments: str, ids: Iterable[bytes] = ()) -> bytes:
        """Returns what git printed before it ended, failed or reached a limit."""
        environment = {
            "PATH": os.environ.get("PATH", os.defpath),
            "GIT_DIR": str(self.home),
            "GIT_OBJECT_DIRECTORY": str(self.objects),
            "GIT_CONFIG_NOSYSTEM": "1",
        }
        (self.home / "ids").write_bytes(b"".join(name + b"\n" for name in ids))
        with (
            (self.home / "ids").open("rb") as stdin,
            subprocess.Popen(
                ["git", *arguments],
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd=self.home,
                env=environment,
            ) as process,
        ):
            assert process.stdout
            timer = threading.Timer(self.deadline - time.monotonic(), process.kill)
            timer.daemon = True
            timer.start()
            output = process.stdout.read(MOST_OUTPUT_BYTES)
            if is_cut := len(output) == MOST_OUTPUT_BYTES:
                process.kill()
            status = process.wait()
            timer.cancel()
        if is_cut or time.monotonic() >= self.deadline:
            self.gap = "its search stopped at a limit"
        elif status:
            self.gap = self.gap or "git cannot read all of it"
        return output


def _python_blobs(git: _Git) -> dict[bytes, tuple[str, str]]:
    """The newest first, each with a commit that added it and its name there."""
    objects = LISTED_OBJECT.findall(git("cat-file", "--batch-all-objects", "--batch-check", "--unordered"))
    small = {name for name, kind, size in objects if kind == b"blob" and int(size) <= MOST_BYTES["file"]}
    commits = [name for name, kind, _ in objects if kind == b"commit"]
    if not commits:
        return {}
    if len(commits) > MOST_COMMITS:
        git.gap = f"only its newest {MOST_COMMITS:,} commits were searched"
        commits = git("rev-list", "--stdin", "--no-walk", ids=commits).split()[:MOST_COMMITS]
    changes = ["--raw", "--no-abbrev", "--no-renames", "--root", "-m", "-z", "--format=commit %H"]
    blobs, commit = {}, b""
    for match in COMMIT_OR_CHANGE.finditer(git("log", "--stdin", "--no-walk", *changes, ids=commits)):
        commit = match[1] or commit
        if match[2] in small and match[3].endswith(b".py"):
            blobs[match[2]] = commit.decode(), match[3].decode(errors="replace")
    return blobs


def _versions(git: _Git) -> Iterator[Version]:
    blobs = _python_blobs(git)
    output = io.BytesIO(git("cat-file", "--batch", ids=blobs))
    while (heading := LISTED_OBJECT.match(output.readline())) and heading[1] in blobs:
        yield Version(*blobs[heading[1]], output.read(int(heading[3])))
        output.readline()


def _objects_of(root: Path) -> Path:
    """Git would follow a link or a list of alternates to other repositories on this machine."""
    objects = require_inside(root, root / ".git" / "objects")
    if os.path.lexists(objects / "info" / "alternates"):
        raise InputError("it borrows objects from outside the folder")
    for pattern in ("*", "*/*"):
        for path in objects.glob(pattern):
            if path.is_symlink():
                require_inside(root, path)
    return objects.resolve()


def search_history(root: Path, digests: Collection[str]) -> History:
    if not (root / ".git" / "objects").is_dir():
        return History(gap="the folder has none")
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        (home / "refs").mkdir()
        (home / "HEAD").write_text("ref: refs/heads/none\n")
        try:
            git = _Git(home, _objects_of(root), time.monotonic() + TIME_LIMIT_S)
            if (shallow := require_inside(root, root / ".git" / "shallow")).is_file():
                (home / "shallow").write_bytes(read_bytes(shallow))
                git.gap = "the clone is shallow"
            versions = {digest: version for version in _versions(git) if (digest := sha256(version.content)) in digests}
        except InputError as error:
            return History(gap=str(error))
        except FileNotFoundError:
            return History(gap="git is not installed")
    return History(versions, git.gap)
