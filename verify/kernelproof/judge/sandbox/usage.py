"""The memory that a confined process and all that it has started are using."""

import contextlib
import os
from collections.abc import Callable, Iterator

import psutil


def _members(group: int) -> Iterator[psutil.Process]:
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group:
                yield psutil.Process(pid)


def _total(group: int, measure: Callable[[psutil.Process], int]) -> int:
    total = 0
    for member in _members(group):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += measure(member)
    return total


def _resident(process: psutil.Process) -> int:
    return process.memory_info().rss


def _proportional(process: psutil.Process) -> int:
    try:
        return process.memory_full_info().pss
    except psutil.AccessDenied:  # it has made itself undumpable
        return _resident(process)


def exceeds(group: int, limit_bytes: int) -> bool:
    """Resident sizes are quick to read, but count a page that forks share once for each. The second sum does not."""
    return _total(group, _resident) > limit_bytes and _total(group, _proportional) > limit_bytes
