"""Changes several files of an archive together, or none of them.

The new files and copies of the old ones are staged first. A journal then marks the few renames
that follow, so that even a killed process can be undone by the next one.
"""

import contextlib
import json
import os
import shutil
import signal
from collections.abc import Iterator, Mapping
from pathlib import Path

from kernelproof.errors import InputError

STAGING = ".publishing"


def _journal(root: Path) -> Path:
    return root / STAGING / "journal.json"


def was_interrupted(root: Path) -> bool:
    return _journal(root).exists()


def _undo(root: Path) -> None:
    """Puts back whatever a journal lists, and clears the staging folder."""
    if was_interrupted(root):
        for index, name in enumerate(json.loads(_journal(root).read_text())):
            target, old = root / name, root / STAGING / f"{index}.old"
            if not target.resolve().is_relative_to(root.resolve()):
                raise InputError(f"{_journal(root)}: names {name}, which is outside the archive")
            if old.exists():
                shutil.copy2(old, target)
            elif target.parent.exists():
                target.unlink(missing_ok=True)
                _remove_empty_folders(target.parent, root)
        _journal(root).unlink()
    shutil.rmtree(root / STAGING, ignore_errors=True)


def _remove_empty_folders(folder: Path, root: Path) -> None:
    while folder != root and not any(folder.iterdir()):
        folder.rmdir()
        folder = folder.parent


@contextlib.contextmanager
def exclusive(root: Path) -> Iterator[None]:
    """Holds the archive for one writer, and leaves it as it was unless `commit` finishes."""
    import fcntl  # readers, who may be on Windows, never get here

    folder = os.open(root, os.O_RDONLY)
    handlers = {stop: signal.signal(stop, signal.default_int_handler) for stop in (signal.SIGTERM, signal.SIGHUP)}
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        _undo(root)
        try:
            yield
        finally:
            _undo(root)
    finally:
        os.close(folder)
        for stop, handler in handlers.items():
            signal.signal(stop, handler)


def commit(root: Path, changes: Mapping[Path, bytes | None]) -> None:
    """Writes each path's content, or deletes the path for None. Call it inside `exclusive`."""
    staging = root / STAGING
    staging.mkdir()
    for index, (path, content) in enumerate(changes.items()):
        if path.exists():
            shutil.copy2(path, staging / f"{index}.old")
        if content is not None:
            (staging / f"{index}.new").write_bytes(content)
    (staging / "journal.new").write_text(json.dumps([path.relative_to(root).as_posix() for path in changes]))
    os.replace(staging / "journal.new", _journal(root))
    for index, (path, content) in enumerate(changes.items()):
        if content is None:
            path.unlink()
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            os.replace(staging / f"{index}.new", path)
    _journal(root).unlink()
