"""Where a command may write what is no part of an archive."""

import itertools
import os
from pathlib import Path

from kernelproof.archive.checksums import archive_owning
from kernelproof.archive.writing import write_atomically
from kernelproof.errors import InputError


def _require_outside_archives(path: Path) -> None:
    if root := archive_owning(path):
        raise InputError(f"{path}: cannot write there: it would break the checksums of the archive in {root}")


def can_write_in(folder: Path) -> bool:
    _require_outside_archives(folder)
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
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


def require_writable_run(out: Path) -> None:
    """Asked before a run, whose minutes would otherwise be lost."""
    if not (can_write_file(out) if out.suffix == ".json" else can_write_in(out)):
        raise InputError(f"{out}: cannot write a run there")
