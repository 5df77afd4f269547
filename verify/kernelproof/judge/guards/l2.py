"""The two calls to the CUDA driver that torch does not offer. Both act on the current context."""

import ctypes
import functools

PERSISTING_L2_CACHE_SIZE = 0x06


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {status}")


def persisting_l2_bytes() -> int:
    """How much of L2 is set aside for lines that outlast a flush."""
    size = ctypes.c_size_t()
    _call("cuCtxGetLimit", ctypes.byref(size), PERSISTING_L2_CACHE_SIZE)
    return size.value


def release_persisting_lines() -> None:
    _call("cuCtxResetPersistingL2Cache")
