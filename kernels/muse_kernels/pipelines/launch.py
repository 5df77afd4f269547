"""Launches for eager calls, in which the host's time counts.

Triton looks at every argument of every launch to find its kernel. A `Launch` is planned once for a shape, and after
its first call goes straight to the compiled kernel's launcher.
"""

import functools
from typing import Any

import torch
import triton

from muse_kernels.hopper.launch import LAUNCH_OPTIONS

Strides = tuple[int, ...]
planned = functools.lru_cache(maxsize=1024)  # for a function from shapes and strides to launches


def tile_for(size: int, least: int, most: int) -> int:
    """The power of two that covers `size`, within those limits."""
    return max(least, min(most, triton.next_power_of_2(size)))


class Launch:
    """The kernel's parameters are its tensors, then any unspecialised scalars, and then the `settings`."""

    def __init__(self, kernel: Any, grid: tuple[int, ...], warps: int = 4, stages: int = 3, **settings: Any) -> None:
        self.kernel, self.grid = kernel, (*grid, 1, 1)[:3]
        self.settings = tuple(settings[name] for name in kernel.arg_names[-len(settings) :])
        self.options = {"num_warps": warps, "num_stages": stages, **LAUNCH_OPTIONS}
        self.compiled: dict[tuple[int, ...], Any] = {}  # by the device, and the alignments that Triton specialises on

    def __call__(self, *tensors: torch.Tensor, scalars: tuple[float, ...] = ()) -> None:
        """The tensors must be on the current device, and have the same dtypes in every call."""
        device, pointers = tensors[0].get_device(), [tensor.data_ptr() for tensor in tensors]
        key = device, *[pointer % 16 == 0 for pointer in pointers]
        if compiled := self.compiled.get(key):
            stream = torch._C._cuda_getCurrentRawStream(device)
            launch = *self.grid, stream, compiled.function, compiled.packed_metadata, None, None, None  # and no hooks
            compiled.run(*launch, *pointers, *scalars, *self.settings)
        else:
            compiled = self.kernel[self.grid](*tensors, *scalars, *self.settings, **self.options)
            self.compiled[key] = compiled if device >= 0 else None
