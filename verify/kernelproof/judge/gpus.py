"""What NVML says of this machine's GPUs. It needs no torch, so the parent can ask too."""

from collections.abc import Callable
from typing import Any

import pynvml

from kernelproof.plugin.board import HOPPER


def _of_each_gpu(ask: Callable[[Any], Any]) -> list[Any]:
    """Nothing where there is no driver."""
    try:
        pynvml.nvmlInit()
        return [ask(pynvml.nvmlDeviceGetHandleByIndex(index)) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []


def gpu_uuids() -> list[str]:
    return _of_each_gpu(pynvml.nvmlDeviceGetUUID)


def gpu_names() -> list[str]:
    return _of_each_gpu(pynvml.nvmlDeviceGetName)


def gpu_memory_bytes() -> list[int]:
    return _of_each_gpu(lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).total)


def used_bytes(uuid: str) -> int:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid), pynvml.nvmlMemory_v2).used


def driver_version() -> str | None:
    return next(iter(_of_each_gpu(lambda _: pynvml.nvmlSystemGetDriverVersion())), None)


if __name__ == "__main__":  # `make verify`
    raise SystemExit(HOPPER not in _of_each_gpu(pynvml.nvmlDeviceGetCudaComputeCapability))
