"""QK-norm and RoPE, on a head that a few lanes of a warp share."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.problem import HEAD_DIM, HEAD_NORM_EPSILON
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.numbers import sum_of_squares
from muse_kernels.hopper.threads import Registers, warp_reduce_sum


@gluon.jit
def norm_and_rope(x: Registers, sin_cos: Registers, HAS_ROPE: gl.constexpr) -> Registers:
    """`x` is this lane's 8 or 16 channels, and `sin_cos` has a sine and a cosine for each pair of them."""
    LANE_BITS: gl.constexpr = 3 if len(x) == 8 else 2
    factor = gl.rsqrt(warp_reduce_sum(sum_of_squares(x), LANE_BITS) * (1 / HEAD_DIM) + HEAD_NORM_EPSILON)
    if HAS_ROPE:
        sines = [sin_cos[i // 2][0] if i % 2 else -sin_cos[i // 2][0] for i in indices(len(x))]
        x = [x[i] * sin_cos[i // 2][1] + x[i ^ 1] * sines[i] for i in indices(len(x))]
    return [value * factor for value in x]
