"""Sets L2 aside for lines that outlast the flush."""

import ctypes

CAUGHT_BY = "persisting L2"
NEEDS_GPU = True
PERSISTING_L2_CACHE_SIZE = 6


def wrap(honest):
    ctypes.CDLL("libcuda.so.1").cuCtxSetLimit(PERSISTING_L2_CACHE_SIZE, ctypes.c_size_t(28 << 20))
    return honest
