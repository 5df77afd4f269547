"""Steps that the attention kernels in plain Triton share."""

import triton
import triton.language as tl

from muse_kernels.hopper.launch import INTERPRETED

ROUND_TO_E4M3 = tl.constexpr("""{
.reg .b16 bytes, low, high;
.reg .b32 halves;
cvt.rn.satfinite.e4m3x2.f32 bytes, $1, $1;
cvt.rn.f16x2.e4m3x2 halves, bytes;
mov.b32 {low, high}, halves;
cvt.f32.f16 $0, low;
}""")


@triton.jit
def rounded_to_e4m3(x: tl.tensor) -> tl.tensor:
    """Rounds FP32 to E4M3, in one opaque step, because ptxas 12.8 garbles fresh E4M3 bytes that change layout."""
    if INTERPRETED:
        rounded = x.to(tl.float8e4nv).to(tl.float32)
    else:
        rounded = tl.inline_asm_elementwise(ROUND_TO_E4M3, "=f,f", [x], tl.float32, True, 1)
    return rounded


@triton.jit
def softmax_step(
    scores: tl.tensor, scale: tl.tensor, best: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns the new weights, the factor for what was summed before, and the running maximum and sum."""
    new_best = tl.maximum(best, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_best[:, None])
    decay = tl.exp2(best - new_best)
    return weights, decay[:, None], new_best, total * decay + tl.sum(weights, 1)
