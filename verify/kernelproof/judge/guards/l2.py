"""Lines that persist in L2 would outlast the flush before a replay. Both calls act on the current context."""

import torch

from kernelproof.judge import driver


def _has_persisting_lines() -> bool:
    return torch.cuda.get_device_capability() >= (8, 0)


def persisting_l2_bytes() -> int:
    limit = driver.bindings().CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE
    return driver.call("cuCtxGetLimit", limit) if _has_persisting_lines() else 0


def release_persisting_lines() -> None:
    if _has_persisting_lines():
        driver.call("cuCtxResetPersistingL2Cache")
