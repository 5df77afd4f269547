"""Plans for eager calls, in which the host's time counts.

A plan lists a shape's outputs, its scratch buffers and its launches. Its first call goes through torch and Triton,
and later ones replay that.
"""

import functools
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton

from muse_kernels.hopper.launch import LAUNCH_LOG, launch_kernel, logging_launches
from muse_kernels.hopper.replay import DATA_PTR, Recording, Replay, with_own_storage

Strides = tuple[int, ...]
planned = functools.lru_cache(maxsize=1024)  # for a function from shapes and strides to a plan


def tile_for(size: int, least: int, most: int) -> int:
    """The power of two that covers `size`, within those limits."""
    return max(least, min(most, triton.next_power_of_2(size)))


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16


class Launch:
    """A parameter that `settings` leaves out takes the plan's value of its own name, and a string names another."""

    def __init__(self, kernel: Any, grid: tuple[int, ...], warps: int = 4, stages: int = 3, **settings: Any) -> None:
        self.kernel, self.grid = kernel, grid
        self.arguments = [settings.get(name, name) for name in kernel.arg_names]
        self.options = {"num_warps": warps, "num_stages": stages}

    def through_triton(self, named: dict[str, Any]) -> None:
        values = [named[value] if isinstance(value, str) else value for value in self.arguments]
        launch_kernel(self.kernel, self.grid, *values, **self.options)


Steps = tuple[dict[str, Buffer], list[Launch]]  # a plan's scratch and its launches


class _ThreadReplays(threading.local):
    def __init__(self) -> None:
        # By the stream, the device, and the alignments that Triton specialises on.
        self.replays: dict[tuple[int, ...], Replay] = {}


class Plan:
    def __init__(
        self,
        inputs: Sequence[str],
        outputs: dict[str, Buffer],
        scratch: dict[str, Buffer],
        launches: Sequence[Launch],
        scalars: Sequence[str] = (),
    ) -> None:
        self.names, self.launches = [*inputs, *outputs, *scratch, *scalars], launches
        self.outputs, self.scratch = list(outputs.values()), list(scratch.values())
        self.of_thread = _ThreadReplays()

    def _through_triton(
        self, inputs: Sequence[torch.Tensor], scalars: Sequence[float]
    ) -> tuple[tuple[torch.Tensor, ...], list[torch.Tensor]]:
        """Gives the outputs and the scratch buffers."""
        outputs = tuple(inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in self.outputs)
        scratch = [inputs[0].new_empty(shape, dtype=dtype) for shape, dtype in self.scratch]
        named = dict(zip(self.names, [*inputs, *outputs, *scratch, *scalars], strict=True))
        for launch in self.launches:
            launch.through_triton(named)
        return outputs, scratch

    def _record(
        self, key: tuple[int, ...], inputs: Sequence[torch.Tensor], scalars: Sequence[float]
    ) -> tuple[torch.Tensor, ...]:
        inputs, scalars = list(map(with_own_storage, inputs)), [1.0 * scalar for scalar in scalars]  # all new objects
        with logging_launches() as launches:
            outputs, scratch = self._through_triton(inputs, scalars)
        if (call := Recording(launches, inputs, outputs, scratch, scalars)).is_replayable():
            self.of_thread.replays[key] = Replay(call, stream=key[0])
        return outputs

    def __call__(self, *inputs: torch.Tensor, scalars: Sequence[float] = ()) -> tuple[torch.Tensor, ...]:
        """The inputs must be on the current device, and have the same dtypes in every call."""
        if (device := inputs[0].get_device()) < 0 or LAUNCH_LOG.get():
            return self._through_triton(inputs, scalars)[0]
        addresses = list(map(DATA_PTR, inputs))
        key: tuple[int, ...] = torch._C._cuda_getCurrentRawStream(device), device
        if math.gcd(16, *addresses) < 16:
            key += tuple(address % 16 == 0 for address in addresses)
        if (replay := self.of_thread.replays.get(key)) is None:
            return self._record(key, inputs, scalars)
        return replay(addresses, scalars)
