"""Blocks of memory that two processes both map, on the host or on the GPU. A file descriptor hands one over."""

import mmap
import os
import tempfile
from typing import Any

import torch

from kernelproof.judge import driver


def _gpu_properties() -> Any:
    cu = driver.bindings()
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.requestedHandleTypes = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = torch.cuda.current_device()
    return properties


def _new_gpu_block(least_bytes: int) -> tuple[int, int]:
    torch.cuda.empty_cache()
    properties, flags = _gpu_properties(), driver.bindings().CUmemAllocationGranularity_flags
    step = driver.call("cuMemGetAllocationGranularity", properties, flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED)
    size = -(-least_bytes // step) * step
    handle = driver.call("cuMemCreate", size, properties, 0)
    descriptor = driver.call("cuMemExportToShareableHandle", handle, properties.requestedHandleTypes, 0)
    driver.call("cuMemRelease", handle)
    return int(descriptor), size


def _new_host_block(size: int) -> tuple[int, int]:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("kernelproof")
    else:  # macOS
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    os.ftruncate(descriptor, size)
    return descriptor, size


def new_block(device_type: str, least_bytes: int) -> tuple[int, int]:
    """Gives a descriptor, which the caller closes, and the block's size."""
    return _new_gpu_block(least_bytes) if device_type == "cuda" else _new_host_block(least_bytes)


class GpuMapping:
    def __init__(self, descriptor: int, size: int) -> None:
        cu, properties = driver.bindings(), _gpu_properties()
        handle = driver.call("cuMemImportFromShareableHandle", descriptor, properties.requestedHandleTypes)
        address = driver.call("cuMemAddressReserve", size, 0, 0, 0)
        driver.call("cuMemMap", address, size, 0, handle, 0)
        driver.call("cuMemRelease", handle)
        access = cu.CUmemAccessDesc()
        access.location, access.flags = properties.location, cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        driver.call("cuMemSetAccess", address, size, [access], 1)
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (int(address), False),
            "version": 2,
        }


def mapped(device_type: str, descriptor: int, size: int) -> torch.Tensor:
    """The block's bytes. On the host they are unmapped with their last tensor, and on the GPU only by `unmap`."""
    if device_type == "cuda":
        return torch.as_tensor(GpuMapping(descriptor, size), device="cuda")
    return torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)


def unmap(block: torch.Tensor) -> None:
    """No tensor in the block may be used afterwards."""
    if block.is_cuda:
        torch.cuda.synchronize()
        driver.call("cuMemUnmap", block.data_ptr(), len(block))
        driver.call("cuMemAddressFree", block.data_ptr(), len(block))
