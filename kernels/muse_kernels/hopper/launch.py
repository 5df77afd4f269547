"""How every kernel is launched: it starts while the one before it is still running (programmatic dependent launch).

Every kernel here calls `grid_dependency_sync` before it touches anything that the previous one may write.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # the interpreter runs no PTX
H200_SMS = 132
# The kernels are tuned and checked with multiplies and adds fused, which not every Triton does unless it is told to.
LAUNCH_OPTIONS: dict[str, Any] = {"launch_pdl": True, "enable_fp_fusion": True}
SM_LIMIT: ContextVar[Callable[[], int] | None] = ContextVar("SM limit", default=None)  # such as a green context's


class KernelLaunch(NamedTuple):
    kernel: Any  # the `triton.jit` or `gluon.jit` function
    grid: tuple[int, ...]
    cluster: int  # the number of CTAs in each cluster
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    compiled: Any = None  # Triton's `CompiledKernel`, once it has been launched


class LaunchLog(NamedTuple):
    launches: list[KernelLaunch]
    is_dry: bool = False  # nothing is compiled or launched


LAUNCH_LOG: ContextVar[LaunchLog | None] = ContextVar("launch log", default=None)


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, cluster: int = 1, **options: Any) -> None:
    """`grid[0]` counts clusters, and `program_id(0)` their CTAs. The constant arguments must determine `cluster`.

    Gluon's own `num_ctas` has to be a power of two. A kernel that has no block tensors is the same
    code for any number, so it is compiled for one CTA and only its launcher is told otherwise.
    """
    log = LAUNCH_LOG.get()
    options = options | LAUNCH_OPTIONS
    compiled = None
    if not (log and log.is_dry):
        if cluster > 1 and (compiled := kernel.warmup(*arguments, grid=grid, **options)):  # None if a hook skips it
            compiled.packed_metadata = compiled.metadata.num_warps, cluster, compiled.metadata.shared
        compiled = kernel[grid](*arguments, **options)
    if log:
        log.launches.append(KernelLaunch(kernel, grid, cluster, arguments, options, compiled))


@contextlib.contextmanager
def logging_launches(is_dry: bool = False) -> Iterator[list[KernelLaunch]]:
    token = LAUNCH_LOG.set(log := LaunchLog([], is_dry))
    try:
        yield log.launches
    finally:
        LAUNCH_LOG.reset(token)


def sm_count(device: torch.device) -> int:
    """Counts the SMs that a launch can use. CTAs that wait for one another would hang if there were more of them.

    With CPU tensors, kernels are only compiled, and the count is an H200's.
    """
    count = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else H200_SMS
    return min(count, limit()) if (limit := SM_LIMIT.get()) else count


@triton.jit
def grid_dependency_sync() -> None:
    """Returns once the previous kernel has finished, and lets the next one start its own preamble."""
    if not INTERPRETED:
        tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents;", "=r,~{memory}", [], tl.int32, False, 1
        )


@triton.jit
def grid_dependency_wait() -> None:
    """Returns once the previous kernel has finished, but does not let the next one start."""
    tl.inline_asm_elementwise("griddepcontrol.wait;", "=r,~{memory}", [], tl.int32, False, 1)


@triton.jit
def launch_dependents() -> None:
    """Lets the next kernel start. It finds this warp's stores in memory, even before it waits."""
    PTX: tl.constexpr = "fence.acq_rel.gpu; bar.warp.sync -1; griddepcontrol.launch_dependents;"
    tl.inline_asm_elementwise(PTX, "=r,~{memory}", [], tl.int32, False, 1)


@triton.jit
def launch_dependents_early() -> None:
    """Lets the next kernel start before this one has waited, so its preamble may run beside the previous kernel too."""
    tl.inline_asm_elementwise("griddepcontrol.launch_dependents;", "=r", [], tl.int32, False, 1)
