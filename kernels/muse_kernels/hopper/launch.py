"""Programmatic dependent launch: a kernel starts while the one before it is still running.

Every kernel here calls `wait_for_inputs` before it touches anything that the previous one may write.
"""

import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # the interpreter runs no PTX
H200_SMS = 132


def sm_count(device: torch.device) -> int:
    """An H200's for a CPU tensor, with which kernels are only compiled."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else H200_SMS


@triton.jit
def wait_for_inputs() -> None:
    """Returns once the previous kernel has finished, and lets the next one start its own preamble."""
    if not INTERPRETED:
        tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents;", "=r,~{memory}", [], tl.int32, False, 1
        )
