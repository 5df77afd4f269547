"""Changes several files of an archive together, or none of them.

The old and the new copy of each file are staged, and a journal names them before anything changes, so that even a
killed process can be undone by the next one. Undoing only renames and deletes, so it works on a full disk. The journal
names its own folder's inode, which no copy or clone of the archive keeps, so a stranger's is never obeyed.
"""

import contextlib
import os
import shutil
import signal
from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import BaseModel, ValidationError

from kernelproof.archive.durable_files import sync_folder, write_atomically, write_synced
from kernelproof.errors import InputError
from kernelproof.records.files import read_bytes

STAGING = ".publishing"
# Inode, modification time and size. Bytes would not do: a pull may bring the very file that a publish added.
Identity = tuple[int, int, int]


class Change(BaseModel):
    name: str
    existed: bool
    left: Identity | None  # None for a file that is deleted


class Journal(BaseModel):
    inode: int
    changes: list[Change]


def _journal(root: Path) -> Path:
    return root / STAGING / "journal.json"


def _identity(path: Path) -> Identity | None:
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def _journaled(root: Path) -> list[Change]:
    if not _journal(root).exists():
        return []
    with contextlib.suppress(InputError, ValidationError):
        journal = Journal.model_validate_json(read_bytes(_journal(root)) if _journal(root).is_file() else b"")
        if journal.inode == (root / STAGING).lstat().st_ino:
            return journal.changes
    raise InputError(
        f"{_journal(root)}: no publish in this folder wrote it, or an older release did;"
        f" move {STAGING} away, and run `verify`"
    )


def _has_effect(root: Path, changes: list[Change]) -> bool:
    """Whether anything is still as the journal left it, which it is not once the user has restored the archive.

    A missing file does not show who deleted it. So the writes decide, and they are made before the deletions.
    """
    writes = [change for change in changes if change.left]
    return any(_identity(root / change.name) == change.left for change in writes or changes)


def _is_held(root: Path) -> bool:
    if os.name != "posix":  # where nothing can publish
        return False
    import fcntl

    folder = os.open(root, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(folder)
    return False


def require_settled(root: Path) -> None:
    """For a reader, who would otherwise take half of a publication for a broken archive."""
    if not _journal(root).exists():
        return
    if _is_held(root):
        raise InputError(f"{root}: a publish is under way; try again when it has ended")
    if _has_effect(root, _journaled(root)):
        raise InputError(
            f"{root}: a publish was killed part-way; the next `kernelproof publish` in that same folder undoes it"
        )


def _restore_files(root: Path, changes: list[Change]) -> None:
    """Puts back each file that is still as the journal left it, from the copy made before its first change."""
    names = [change.name for change in changes]
    for change in reversed(changes):
        target, first = root / change.name, names.index(change.name)
        if not target.resolve().is_relative_to(root.resolve()):
            raise InputError(f"{_journal(root)}: names {change.name}, which is outside the archive")
        if _identity(target) != change.left:
            continue
        if (old := root / STAGING / f"{first}.old").exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(old, target)
            sync_folder(target.parent)
        elif not changes[first].existed:
            target.unlink(missing_ok=True)


def _undo(root: Path) -> None:
    """Undoes what a journal lists, and clears the staging folder."""
    changes = _journaled(root)
    if _has_effect(root, changes):
        _restore_files(root, changes)
    for change in changes:  # a folder may have been made for a file that never arrived
        if not change.existed and (folder := (root / change.name).parent).is_dir():
            _remove_empty_folders(folder, root)
    _journal(root).unlink(missing_ok=True)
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


def _staged(root: Path, path: Path, content: bytes | None, index: int) -> Change:
    old, new, existed = root / STAGING / f"{index}.old", root / STAGING / f"{index}.new", path.is_file()
    for copy, copied in ((old, path.read_bytes() if existed else None), (new, content)):
        if copied is not None:
            write_synced(copy, copied)
            if existed:
                shutil.copymode(path, copy)
    return Change(name=path.relative_to(root).as_posix(), existed=existed, left=_identity(new))


def write_changes(root: Path, changes: Mapping[Path, bytes | None]) -> None:
    """Writes each path's content, or deletes the path for None. Call it inside `exclusive`, as often as is needed."""
    staging, journaled = root / STAGING, _journaled(root)
    staging.mkdir(exist_ok=True)
    paths = [path for path, content in changes.items() if not path.is_file() or path.read_bytes() != content]
    paths.sort(key=lambda path: changes[path] is None)  # deletions last, as `_has_effect` needs
    numbered = list(enumerate(paths, start=len(journaled)))
    journaled += [_staged(root, path, changes[path], index) for index, path in numbered]
    journal = Journal(inode=staging.lstat().st_ino, changes=journaled)
    write_atomically(_journal(root), journal.model_dump_json().encode())
    for index, path in numbered:
        if changes[path] is None:
            path.unlink()
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            os.replace(staging / f"{index}.new", path)
        sync_folder(path.parent)
        _remove_empty_folders(path.parent, root)


def commit(root: Path) -> None:
    _journal(root).unlink()
    sync_folder(root / STAGING)
