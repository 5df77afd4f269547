"""What a launch takes from the current stream: its scratch memory, and the number of SMs that it can use.

Every stream, and every stream of every captured graph, has scratch memory of its own, so launches that share a
buffer are always ordered. A graph zeroes its buffers itself, once a replay, so they can come from its own memory
pool, and a replay that was cut short spoils nothing. The graphs that `torch.compile` makes itself allow no memory in
their pool that outlives a call, so there each call has a buffer of its own.
"""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from muse_kernels.hopper.compile_time import padded
from muse_kernels.hopper.launch import SM_LIMIT
from muse_kernels.hopper.scratch import SCRATCH_SOURCE


@dataclass
class _Scratch:
    capture: int
    largest: torch.Tensor = field(default_factory=lambda: torch.empty(0))


_SCRATCH: dict[tuple[torch.cuda.Stream, bool], _Scratch] = {}  # a stream's own, and those of its latest capture


def _ask_driver(function: str, *arguments: Any) -> list[Any]:
    from cuda.bindings import driver

    error, *results = getattr(driver, function)(*arguments)
    if error != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function} failed with {error.name}")
    return results


def _capture_id(stream: torch.cuda.Stream) -> int:
    return int(_ask_driver("cuStreamGetCaptureInfo", stream.cuda_stream)[1])


def _stream_sms() -> int:
    """Fewer than the device's in a green context. Under a limit of MPS the device itself reports fewer."""
    from cuda.bindings.driver import CUdevResourceType

    stream = torch.cuda.current_stream()
    if not int(_ask_driver("cuCtxGetCurrent")[0]):
        stream.query()  # a new thread has no context before its first call to CUDA's runtime
    (context,) = _ask_driver("cuStreamGetCtx", stream.cuda_stream)
    return _ask_driver("cuCtxGetDevResource", context, CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)[0].sm.smCount


def _is_compilers_stream(stream: torch.cuda.Stream) -> bool:
    """Whether `torch.compile` warms up and captures its own graphs on this stream."""
    if not (trees := sys.modules.get("torch._inductor.cudagraph_trees")):
        return False
    container = getattr(trees.local, "tree_manager_containers", {}).get(stream.device_index)  # of this thread
    return bool(container and container.tree_manager and container.tree_manager.stream == stream)


def _stream_zeros(words: int, device: torch.device) -> torch.Tensor:
    stream, is_capturing = torch.cuda.current_stream(device), torch.cuda.is_current_stream_capturing()
    if _is_compilers_stream(stream):
        return torch.zeros(words, dtype=torch.int32, device=device)
    key, capture = (stream, is_capturing), _capture_id(stream) if is_capturing else 0
    if key not in _SCRATCH or _SCRATCH[key].capture != capture:
        _SCRATCH[key] = _Scratch(capture)
    if len(_SCRATCH[key].largest) < words:
        # A graph pays for every word in every replay. Outside one, each replay keeps its buffer, so few should be made.
        size = words if is_capturing else padded(words)
        _SCRATCH[key].largest = torch.zeros(size, dtype=torch.int32, device=device)
    return _SCRATCH[key].largest


@contextlib.contextmanager
def launching_on(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    scratch_before, limit_before = SCRATCH_SOURCE.set(_stream_zeros), SM_LIMIT.set(_stream_sms)
    try:
        with torch.cuda.device(device):
            yield
    finally:
        SCRATCH_SOURCE.reset(scratch_before)
        SM_LIMIT.reset(limit_before)
