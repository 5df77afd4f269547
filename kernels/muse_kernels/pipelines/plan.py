"""Plans for eager calls, in which the host's time counts.

A plan lists a shape's outputs, its scratch buffers and its launches. Its first call goes through torch and Triton.
Later ones allocate as Inductor's code does, all scratch at once, and go straight to the driver.
"""

import functools
import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton

from muse_kernels.hopper.compile_time import rounded_up
from muse_kernels.hopper.launch import LAUNCH_OPTIONS
from muse_kernels.pipelines.driver import CompiledLaunch, DriverLaunches

Strides = tuple[int, ...]
planned = functools.lru_cache(maxsize=1024)  # for a function from shapes and strides to a plan
SCRATCH_ALIGNMENT = 512  # as torch's own
DATA_PTR = torch.Tensor.data_ptr


def tile_for(size: int, least: int, most: int) -> int:
    """The power of two that covers `size`, within those limits."""
    return max(least, min(most, triton.next_power_of_2(size)))


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16

    def size_in_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def strides(self) -> Strides:
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))


class Launch:
    """A parameter that `settings` leaves out takes the plan's value of its own name, and a string names another."""

    def __init__(self, kernel: Any, grid: tuple[int, ...], warps: int = 4, stages: int = 3, **settings: Any) -> None:
        self.kernel, self.grid = kernel, grid
        self.arguments = [settings.get(name, name) for name in kernel.arg_names]
        self.options = {"num_warps": warps, "num_stages": stages, **LAUNCH_OPTIONS}

    def through_triton(self, named: dict[str, Any]) -> CompiledLaunch:
        values = [named[value] if isinstance(value, str) else value for value in self.arguments]
        return CompiledLaunch(self.kernel[self.grid](*values, **self.options), self.grid, self.arguments)


Steps = tuple[dict[str, Buffer], list[Launch]]  # a plan's scratch and its launches


class _ThreadLaunches(threading.local):
    def __init__(self) -> None:
        # By the stream, the device, and the alignments that Triton specialises on.
        self.launches: dict[tuple[int, ...], DriverLaunches] = {}


class Plan:
    def __init__(
        self,
        inputs: Sequence[str],
        outputs: dict[str, Buffer],
        scratch: dict[str, Buffer],
        launches: Sequence[Launch],
        scalars: Sequence[str] = (),
    ) -> None:
        self.tensors, self.scalars, self.launches = [*inputs, *outputs, *scratch], scalars, launches
        self.outputs = [(tuple(own.shape), own.strides(), own.dtype) for own in outputs.values()]
        self.scratch = list(scratch.values())
        sizes = [rounded_up(own.size_in_bytes(), SCRATCH_ALIGNMENT) for own in self.scratch]
        *self.offsets, self.scratch_bytes = itertools.accumulate(sizes, initial=0)
        self.of_thread = _ThreadLaunches()

    def _first_call(
        self, key: tuple[int, ...], inputs: Sequence[torch.Tensor], scalars: Sequence[float]
    ) -> tuple[torch.Tensor, ...]:
        outputs = tuple(inputs[0].new_empty(shape, dtype=dtype) for shape, _, dtype in self.outputs)
        scratch = [inputs[0].new_empty(own.shape, dtype=own.dtype) for own in self.scratch]
        named = dict(zip([*self.tensors, *self.scalars], [*inputs, *outputs, *scratch, *scalars], strict=True))
        compiled = [launch.through_triton(named) for launch in self.launches]
        if key and all(own.kernel and not own.needs_triton() for own in compiled):
            self.of_thread.launches[key] = DriverLaunches(compiled, self.tensors, self.scalars, stream=key[0])
        return outputs

    def __call__(self, *inputs: torch.Tensor, scalars: Sequence[float] = ()) -> tuple[torch.Tensor, ...]:
        """The inputs must be on the current device, and have the same dtypes in every call."""
        if (device := inputs[0].get_device()) < 0:
            return self._first_call((), inputs, scalars)
        addresses = list(map(DATA_PTR, inputs))
        key: tuple[int, ...] = torch._C._cuda_getCurrentRawStream(device), device
        if math.gcd(16, *addresses) < 16:
            key += tuple(address % 16 == 0 for address in addresses)
        if (launches := self.of_thread.launches.get(key)) is None:
            return self._first_call(key, inputs, scalars)
        allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
        outputs = tuple(itertools.starmap(allocate, self.outputs))
        addresses += map(DATA_PTR, outputs)
        if self.scratch_bytes:
            scratch = allocate((self.scratch_bytes,), (1,), torch.uint8)
            addresses += map(scratch.data_ptr().__add__, self.offsets)
        launches(*addresses, *scalars)
        return outputs
