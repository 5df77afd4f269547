"""Blocks of memory that two processes both map, on the host or on the GPU. A file descriptor hands one over."""

import mmap
import os
import tempfile
import types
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


def gpu_granule() -> int:
    """The GPU's memory is mapped in multiples of this many bytes."""
    flags = driver.bindings().CUmemAllocationGranularity_flags
    return driver.call("cuMemGetAllocationGranularity", _gpu_properties(), flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED)


def _new_gpu_block(least_bytes: int) -> tuple[int, int]:
    torch.cuda.empty_cache()
    properties, granule = _gpu_properties(), gpu_granule()
    size = -(-least_bytes // granule) * granule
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


def _map_on_gpu(handle: Any, address: int, size: int) -> None:
    """The address is a reserved one. The memory lasts until it is unmapped."""
    cu = driver.bindings()
    driver.call("cuMemMap", address, size, 0, handle, 0)
    driver.call("cuMemRelease", handle)
    access, properties = cu.CUmemAccessDesc(), _gpu_properties()
    access.location, access.flags = properties.location, cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    driver.call("cuMemSetAccess", address, size, [access], 1)


def map_new_gpu_memory(address: int, size: int) -> None:
    _map_on_gpu(driver.call("cuMemCreate", size, _gpu_properties(), 0), address, size)


def gpu_bytes(address: int, size: int) -> torch.Tensor:
    """A tensor over memory that it does not own."""
    interface = {"shape": (size,), "typestr": "|u1", "data": (address if size else 0, False), "version": 2}
    return torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def mapped(device_type: str, descriptor: int, size: int) -> torch.Tensor:
    """The block's bytes. On the host they are unmapped with their last tensor, and on the GPU only by `unmap`."""
    if device_type == "cuda":
        handle = driver.call("cuMemImportFromShareableHandle", descriptor, _gpu_properties().requestedHandleTypes)
        address = int(driver.call("cuMemAddressReserve", size, 0, 0, 0))
        _map_on_gpu(handle, address, size)
        return gpu_bytes(address, size)
    return torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)


def unmap(block: torch.Tensor) -> None:
    """No tensor in the block may be used afterwards."""
    if block.is_cuda:
        torch.cuda.synchronize()
        driver.call("cuMemUnmap", block.data_ptr(), len(block))
        driver.call("cuMemAddressFree", block.data_ptr(), len(block))
