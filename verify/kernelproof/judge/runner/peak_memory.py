"""The most memory that one call holds at once through torch's allocator, its output included."""

import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

import torch

from kernelproof.judge.runner.state import Runner
from kernelproof.plugin.problem import Data

SILENT = "6"  # above the level of every message from torch's profiler


def _on_a_gpu(call: Callable[[], Any]) -> int:
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated() - before


def _on_a_cpu(call: Callable[[], Any]) -> int:
    """The CPU's allocator keeps no statistics, but it reports to the profiler."""
    os.environ["KINETO_LOG_LEVEL"] = SILENT
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile and profile.kineto_results
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def peak_bytes(device: torch.device, call: Callable[[], Any]) -> int:
    """What was there before the call, such as its inputs and its weights, does not count."""
    return _on_a_gpu(call) if device.type == "cuda" else _on_a_cpu(call)


def peak_of_a_call(runner: Runner, data: Data) -> int:
    return peak_bytes(runner.device, functools.partial(runner.call, data))
