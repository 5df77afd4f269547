"""The experts' activation, for Triton and Gluon alike."""

import triton
import triton.language as tl

from muse_kernels.moe.problem import Swiglu


@triton.jit
def swiglu_factors(gate: tl.tensor, up: tl.tensor, swiglu: Swiglu) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The gate, the sigmoid's argument and the up projection."""
    if swiglu.limit > 0:
        gate = tl.where(gate > swiglu.limit, swiglu.limit, gate)  # unlike a minimum, this keeps a NaN
        up = tl.where(up > swiglu.limit, swiglu.limit, tl.where(up < -swiglu.limit, -swiglu.limit, up))
    if swiglu.up_offset != 0:
        up += swiglu.up_offset
    return gate, gate if swiglu.alpha == 1 else gate * swiglu.alpha, up
