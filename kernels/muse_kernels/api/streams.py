"""Gives every stream, and every stream of every captured graph, scratch memory of its own.

Launches that share a buffer are then always ordered. A graph zeroes its buffers itself, once a replay, so they can
come from its own memory pool, and a replay that was cut short spoils nothing.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from muse_kernels.hopper.scratch import SCRATCH_SOURCE

# `torch.compile`'s own graphs allow no memory in their pool that outlives a call, so they leave the operators out.
OPERATOR_TAGS = (torch.Tag.cudagraph_unsafe,)


@dataclass
class _Buffers:
    capture: int
    by_size: dict[int, torch.Tensor] = field(default_factory=dict)


_BUFFERS: dict[tuple[torch.cuda.Stream, bool], _Buffers] = {}  # a stream's own, and those of its latest capture


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _capture_id(stream: torch.cuda.Stream) -> int:
    status, capture = ctypes.c_int(), ctypes.c_uint64()
    outputs = ctypes.byref(status), ctypes.byref(capture), None, None, None
    if error := _driver().cuStreamGetCaptureInfo_v2(ctypes.c_void_p(stream.cuda_stream), *outputs):
        raise RuntimeError(f"cuStreamGetCaptureInfo failed with CUDA error {error}")
    return capture.value


def _stream_zeros(words: int, device: torch.device) -> torch.Tensor:
    stream, is_capturing = torch.cuda.current_stream(device), torch.cuda.is_current_stream_capturing()
    key, capture = (stream, is_capturing), _capture_id(stream) if is_capturing else 0
    if key not in _BUFFERS or _BUFFERS[key].capture != capture:
        _BUFFERS[key] = _Buffers(capture)
    if words not in (by_size := _BUFFERS[key].by_size):
        by_size[words] = torch.zeros(words, dtype=torch.int32, device=device)
    return by_size[words]


@contextlib.contextmanager
def launching_on(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    before = SCRATCH_SOURCE.set(_stream_zeros)
    try:
        with torch.cuda.device(device):
            yield
    finally:
        SCRATCH_SOURCE.reset(before)
