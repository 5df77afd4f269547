"""Writes that leave the old file or the new one, whenever the machine stops."""

import os
import secrets
import shutil
from pathlib import Path


def write_synced(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_atomically(path: Path, content: bytes) -> None:
    """The new file is made beside the old one, whose permissions it takes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    new = path.parent / f".{secrets.token_hex(8)}.new"
    try:
        write_synced(new, content)
        if path.exists():
            shutil.copymode(path, new)
        os.replace(new, path)
    finally:
        new.unlink(missing_ok=True)
    sync_folder(path.parent)
