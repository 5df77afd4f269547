"""Decides, before anything runs, how this machine confines a submission."""

import math
import os
import sys
from pathlib import Path

import psutil

from kernelproof.errors import InputError
from kernelproof.records.base import Confinement

# Linux 6.2. Earlier versions let a process truncate any file that its user owns.
LEAST_LANDLOCK_ABI = 3
MEMORY_VARIABLE, CACHE_VARIABLE = "KERNELPROOF_MEMORY_GIB", "KERNELPROOF_COMPILE_CACHE"
CONTAINER_MEMORY = Path("/sys/fs/cgroup/memory.max")


def _landlock_abi() -> int:
    """0 where there is no Landlock, or no seccomp to close what Landlock leaves open."""
    if sys.platform != "linux":
        return 0
    import landlockpy
    import seccompy

    try:
        return landlockpy.abi_version() if seccompy.supported() else 0
    except OSError:  # a container's own filter refuses the question
        return 0


def _machine_memory() -> int:
    limit = CONTAINER_MEMORY.read_text().strip() if CONTAINER_MEMORY.exists() else "max"
    return min(psutil.virtual_memory().total, sys.maxsize if limit == "max" else int(limit))


def _memory_limit() -> int:
    if not (given := os.environ.get(MEMORY_VARIABLE)):
        return _machine_memory() // 2
    try:
        gib = float(given)
    except ValueError:
        gib = math.nan
    if not 1 <= gib <= 2**20:
        raise InputError(f'{MEMORY_VARIABLE} is "{given}"; give a number of GiB, 1 or more')
    return round(gib * 2**30)


def kept_cache() -> Path | None:
    """The folder in which the user wants compiled kernels kept from run to run."""
    given = os.environ.get(CACHE_VARIABLE)
    return Path(given).expanduser().resolve() if given else None


def chosen_confinement(wants_sandbox: bool) -> Confinement:
    keeps_cache = kept_cache() is not None
    if not wants_sandbox:
        return Confinement(sandbox="none", kept_compile_cache=keeps_cache)
    if (abi := _landlock_abi()) < LEAST_LANDLOCK_ABI:
        raise InputError(
            "this machine cannot confine a submission, which needs Landlock (Linux 6.2 or later);"
            " if you trust the code, give --no-sandbox to run it with your rights"
        )
    return Confinement(
        sandbox="landlock", landlock_abi=abi, memory_limit_bytes=_memory_limit(), kept_compile_cache=keeps_cache
    )
