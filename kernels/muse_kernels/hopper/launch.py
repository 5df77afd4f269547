"""Programmatic dependent launch: a kernel starts while the one before it is still running.

Every kernel here calls `grid_dependency_sync` before it touches anything that the previous one may write.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # the interpreter runs no PTX
H200_SMS = 132
# The kernels are tuned and checked with multiplies and adds fused, which not every Triton does unless it is told to.
LAUNCH_OPTIONS: dict[str, Any] = {"launch_pdl": True, "enable_fp_fusion": True}
SM_LIMIT: ContextVar[Callable[[], int] | None] = ContextVar("SM limit", default=None)  # such as a green context's


def sm_count(device: torch.device) -> int:
    """The SMs that a launch can use. CTAs that wait for one another would hang if there were more of them.

    An H200's for a CPU tensor, with which kernels are only compiled.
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
    """The first half of `grid_dependency_sync`."""
    tl.inline_asm_elementwise("griddepcontrol.wait;", "=r,~{memory}", [], tl.int32, False, 1)


@triton.jit
def launch_dependents() -> None:
    """The second half. The next kernel finds this warp's stores in memory, even before it waits."""
    PTX: tl.constexpr = "fence.acq_rel.gpu; bar.warp.sync -1; griddepcontrol.launch_dependents;"
    tl.inline_asm_elementwise(PTX, "=r,~{memory}", [], tl.int32, False, 1)


@triton.jit
def launch_dependents_early() -> None:
    """Before this kernel has waited, so the next one's preamble may run beside the previous one as well."""
    tl.inline_asm_elementwise("griddepcontrol.launch_dependents;", "=r", [], tl.int32, False, 1)
