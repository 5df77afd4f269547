"""Compiled kernels, launched by the CUDA driver from parameters that are laid out once.

Triton's launcher parses every argument of every launch. Here all the launches of a call point into one array of
values, so a call writes its addresses once, and each launch is then a single call to the driver.
"""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

SLOT_BYTES = 8  # of a value. A narrower parameter reads its first bytes, which are the low ones.


class CompiledLaunch(NamedTuple):
    kernel: Any  # Triton's `CompiledKernel`
    grid: tuple[int, ...]
    arguments: list[Any]  # a name stands for a value that each call gives

    def parameters(self) -> list[str | int]:
        """What is left of the arguments at run time, and then Triton's two scratch pointers."""
        kinds = self.kernel.src.signature.values()
        is_left = [isinstance(kind, str) and kind != "constexpr" for kind in kinds]  # a tuple holds only constants
        return [*(value for value, left in zip(self.arguments, is_left, strict=True) if left), 0, 0]

    def needs_triton(self) -> bool:
        """As when a profiler has added to the kernel."""
        return bool(self.kernel.metadata.global_scratch_size or self.kernel.metadata.profile_scratch_size)


@functools.cache
def _launch_kernel() -> Any:
    return ctypes.PyDLL("libcuda.so.1").cuLaunchKernelEx


def _launch_config(launch: CompiledLaunch, stream: int) -> Any:
    from cuda.bindings import driver

    config, overlap, metadata = driver.CUlaunchConfig(), driver.CUlaunchAttribute(), launch.kernel.metadata
    config.gridDimX, config.gridDimY, config.gridDimZ = (*launch.grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = 32 * metadata.num_warps, 1, 1
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = metadata.launch_pdl
    config.sharedMemBytes, config.hStream, config.attrs, config.numAttrs = metadata.shared, stream, [overlap], 1
    return config


class DriverLaunches:
    """For one stream and one thread. A call gives the addresses of `tensors`, and then the FP32 `scalars`."""

    def __init__(
        self, launches: Sequence[CompiledLaunch], tensors: Sequence[str], scalars: Sequence[str], stream: int
    ) -> None:
        parameters = [launch.parameters() for launch in launches]
        constants = list({value for own in parameters for value in own if not isinstance(value, str)})
        slots: list[str | int] = [*tensors, *scalars, *constants]
        self.values = (ctypes.c_int64 * len(slots))(*[0] * (len(tensors) + len(scalars)), *constants)
        self.pack = struct.Struct("Q" * len(tensors) + "f4x" * len(scalars)).pack_into
        self.owners = launches, [_launch_config(launch, stream) for launch in launches]  # of what `calls` points to
        self.calls, self.launch_kernel = [], _launch_kernel()
        for launch, config, own in zip(*self.owners, parameters, strict=True):
            places = [ctypes.addressof(self.values) + SLOT_BYTES * slots.index(value) for value in own]
            pointers = (ctypes.c_void_p * len(places))(*places)
            self.calls.append((ctypes.c_void_p(config.getPtr()), ctypes.c_void_p(launch.kernel.function), pointers))

    def __call__(self, *values: float) -> None:
        self.pack(self.values, 0, *values)
        for config, function, pointers in self.calls:
            if error := self.launch_kernel(config, function, pointers, None):
                raise RuntimeError(f"cuLaunchKernelEx failed with CUDA error {error}")
