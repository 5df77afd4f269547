"""The judge's files may not be opened, nor an installed library's changed."""

import os
from collections.abc import Sequence
from pathlib import Path
from types import FrameType

from kernelproof.judge.guards.violation import Violation
from kernelproof.judge.guards.witness import Arguments, Watchers, Witness, as_folders

FILE_EVENTS = tuple(f"os.{call}" for call in ("chmod", "link", "remove", "rename", "rmdir", "symlink", "truncate"))
WRITING = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_TRUNC


def file_watchers(witness: Witness, private_paths: Sequence[Path]) -> Watchers:
    private = as_folders([*private_paths, "/proc/self/mem"])

    def on_file(event: str, arguments: Arguments, frame: FrameType) -> None:
        writes = event != "open" or arguments[2] & WRITING
        for name in arguments[: 1 if event == "open" else 2]:
            if isinstance(name, str | bytes | os.PathLike):
                (path,) = as_folders([os.fsdecode(name)])
                is_protected = path.startswith(private) or (writes and path.startswith(witness.libraries))
                if is_protected and not (writes and "__pycache__" in path) and witness.is_its_doing(frame):
                    act = "change" if writes else "read"
                    raise Violation("files", f"it tried to {act} {os.path.basename(path[:-1])}")

    return dict.fromkeys(("open", *FILE_EVENTS), on_file)
