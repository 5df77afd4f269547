"""Changes several files of an archive together, or none of them.

A copy of each old file is staged, and a journal names it before it changes, so that even a killed process
can be undone by the next one. The journal names its own folder's inode,
which no copy or clone of the archive keeps, so a stranger's is never obeyed.
"""

import contextlib
import os
import shutil
import signal
from collections.abc import Iterator, Mapping
from pathlib import Path

from kernelproof.archive.writing import sync_folder, write_atomically, write_synced
from kernelproof.errors import InputError
from kernelproof.records.files import read_json, to_json

STAGING = ".publishing"


def _journal(root: Path) -> Path:
    return root / STAGING / "journal.json"


def was_interrupted(root: Path) -> bool:
    return _journal(root).exists()


def _journaled_names(root: Path) -> list[str]:
    with contextlib.suppress(InputError):
        journal = read_json(_journal(root))
        if journal.get("inode") == (root / STAGING).lstat().st_ino:
            return journal["files"]
    raise InputError(f"{_journal(root)}: no publish in this folder wrote it; move {STAGING} away, and run `verify`")


def _undo(root: Path) -> None:
    """Puts back whatever a journal lists, and clears the staging folder."""
    if was_interrupted(root):
        for index, name in reversed(list(enumerate(_journaled_names(root)))):
            target, old = root / name, root / STAGING / f"{index}.old"
            if not target.resolve().is_relative_to(root.resolve()):
                raise InputError(f"{_journal(root)}: names {name}, which is outside the archive")
            if old.exists():
                write_atomically(target, old.read_bytes(), root / STAGING)
            elif target.parent.is_dir():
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


def write_changes(root: Path, changes: Mapping[Path, bytes | None]) -> None:
    """Writes each path's content, or deletes the path for None. Call it inside `exclusive`, as often as is needed."""
    staging, names = root / STAGING, _journaled_names(root) if was_interrupted(root) else []
    staging.mkdir(exist_ok=True)
    for path in changes:
        if path.is_file():
            write_synced(staging / f"{len(names)}.old", path.read_bytes())
        names.append(path.relative_to(root).as_posix())
    write_atomically(_journal(root), to_json({"inode": staging.lstat().st_ino, "files": names}))
    for path, content in changes.items():
        if content is None:
            path.unlink()
            sync_folder(path.parent)
            _remove_empty_folders(path.parent, root)
        else:
            write_atomically(path, content, staging)


def commit(root: Path) -> None:
    _journal(root).unlink()
    sync_folder(root / STAGING)
