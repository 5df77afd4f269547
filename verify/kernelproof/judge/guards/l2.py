"""Lines that persist in L2 would outlast the flush before a replay. Both calls act on the current context."""

from typing import Any

import torch


def _driver() -> Any:
    from cuda.bindings import driver  # here, because a machine with no GPU may have no build of it

    return driver


def _checked(name: str, *arguments: object) -> list[Any]:
    """Nothing from a GPU older than Ampere, which has no such lines."""
    if torch.cuda.get_device_capability() < (8, 0):
        return []
    status, *results = getattr(_driver(), name)(*arguments)
    if status != _driver().CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{name} failed with {status.name}")
    return results


def persisting_l2_bytes() -> int:
    return sum(_checked("cuCtxGetLimit", _driver().CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE))


def release_persisting_lines() -> None:
    _checked("cuCtxResetPersistingL2Cache")
