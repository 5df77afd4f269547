"""Where a command may write what is no part of an archive."""

import errno
import itertools
import os
import shutil
import tempfile
from pathlib import Path

from kernelproof.archive.checksums import archive_owning
from kernelproof.archive.durable_files import write_atomically
from kernelproof.errors import InputError
from kernelproof.records.files import read_json

RUN_BYTES = 8 << 20  # the largest solution, its record and its log


def _require_outside_archives(path: Path) -> None:
    if root := archive_owning(path):
        raise InputError(f"{path}: cannot write there: it would break the checksums of the archive in {root}")


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())


def require_space(folder: Path, size: int, remedy: str) -> None:
    """Writes a file too, because a quota or a disk with no free inodes does not show in the free bytes."""
    try:
        if shutil.disk_usage(folder).free < size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with tempfile.TemporaryFile(dir=folder) as trial:
            trial.write(bytes(min(size, RUN_BYTES)))
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}: a run needs {size >> 20} MiB there; {remedy}") from None


def can_write_in(folder: Path) -> bool:
    _require_outside_archives(folder)
    existing = _nearest_existing(folder)
    return existing.is_dir() and os.access(existing, os.W_OK)


def can_write_file(path: Path) -> bool:
    _require_outside_archives(path)
    return can_write_in(path.parent) and not path.is_dir()


def require_writable_file(path: Path, suffix: str) -> None:
    """The suffix is required so that a slip of the hand cannot overwrite a record or a submission."""
    if path.suffix.lower() != suffix:
        raise InputError(f"{path}: give a name that ends in {suffix}")
    if not can_write_file(path):
        raise InputError(f"{path}: cannot write a file there")


def new_file(folder: Path, stem: str) -> Path:
    names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    return next(path for name in names if not (path := folder / f"{name}.json").exists())


def write_file(path: Path, content: bytes) -> None:
    _require_outside_archives(path)
    write_atomically(Path(os.path.realpath(path)), content)


def _has_other_content_than_a_run(path: Path) -> bool:
    try:
        return path.stat().st_size > 0 and not {"submission_sha256", "benchmarks"} <= read_json(path).keys()
    except InputError:
        return True


def require_writable_run(out: Path) -> None:
    """Asked before a run, whose minutes would otherwise be lost."""
    if not (can_write_file(out) if out.suffix == ".json" else can_write_in(out)):
        raise InputError(f"{out}: cannot write a run there")
    if out.is_file() and _has_other_content_than_a_run(out):  # problems and solutions are JSON files too
        raise InputError(f"{out}: is no earlier run, so it is not overwritten; give --out another name")
    if out.suffix == ".json" and not out.exists() and (log := out.with_suffix(".log")).is_file() and log.stat().st_size:
        raise InputError(f"{log}: is no earlier run's log, so it is not overwritten; give --out another name")
    require_space(_nearest_existing(out.parent if out.suffix == ".json" else out), RUN_BYTES, "--out can name another")


def require_folder_for_runs(out: Path) -> None:
    if out.suffix == ".json":
        raise InputError(f"{out}: give --out a folder")
    require_writable_run(out)
