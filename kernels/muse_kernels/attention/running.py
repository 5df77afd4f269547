"""The running softmax of eight queries, in a warp whose products have keys and channels as their rows.

Lane 4g + t keeps the softmax of queries 2t and 2t + 1. A last row of values is all ones, so that the product adds the
weights up too.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.problem import NO_SCORE
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.threads import Registers, zero_registers


class Attended(NamedTuple):
    row_max: Registers
    acc: Registers  # an accumulator for every 16 channels, and a last one whose rows are all the weights' sum


@gluon.jit
def nothing_attended(CHANNELS: gl.constexpr) -> Attended:
    row_max = [gl.to_tensor(NO_SCORE) for _ in indices(2)]
    return Attended(row_max, [zero_registers(4) for _ in indices(CHANNELS // 16 + 1)])
