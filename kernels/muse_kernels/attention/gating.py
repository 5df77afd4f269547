"""The last step for a row, which is one head of one token: its norm and its gate.

A lane has pairs of adjacent channels, and `channels` gives the first of each. With one pair a whole warp shares the
row, and with four, eight lanes do.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.problem import HEAD_DIM, HEAD_NORM_EPSILON
from muse_kernels.attention.splits import KV_HEADS, Q_HEADS, QKV_WIDTH, SplitBuffers
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_global, store_global
from muse_kernels.hopper.numbers import fast_sigmoid, pack_bf16, sum_of_squares, unpack_bf16
from muse_kernels.hopper.threads import Registers, as_float, warp_reduce_sum


class Gating(NamedTuple):
    row: gl.tensor  # in the batch
    channels: Registers
    logits: Registers  # in BF16 pairs
    value_scale: gl.tensor


@gluon.jit
def gates_of(row: gl.tensor, buffers: SplitBuffers) -> gl.tensor:
    gl.static_assert(Q_HEADS == 1 << 4)
    return buffers.qkv + ((row >> 4) * QKV_WIDTH + (Q_HEADS + 2 * KV_HEADS + (row & Q_HEADS - 1)) * HEAD_DIM)


@gluon.jit
def load_gating(row: gl.tensor, channels: Registers, guard: gl.tensor, buffers: SplitBuffers) -> Gating:
    logits = [load_global(gates_of(row, buffers) + channel, guard, (0,))[0] for channel in channels]
    return Gating(row, channels, logits, as_float(load_global(buffers.cache.value_scale, guard, (0,))[0]))


@gluon.jit
def store_gated_rows(rows: Registers, gatings: Registers, guard: gl.tensor, buffers: SplitBuffers) -> None:
    """Finishes the `Sums` of a few rows at once, so that their shuffles overlap."""
    PAIRS: gl.constexpr = len(gatings[0].channels)
    gl.static_assert(PAIRS == 1 or PAIRS == 4)
    squares = [warp_reduce_sum(sum_of_squares(sums.channels), 5 if PAIRS == 1 else 3) for sums in rows]
    for i in gl.static_range(len(rows)):
        scale = gatings[i].value_scale
        gates = [fast_sigmoid(logit) * scale for logit in unpack_bf16(gatings[i].logits)]
        # The norm cancels the division by the weight, but for its share in the epsilon.
        epsilon = HEAD_NORM_EPSILON * rows[i].weight * rows[i].weight
        factor = gl.rsqrt(squares[i] * (scale * scale * (1 / HEAD_DIM)) + epsilon)
        results = [rows[i].channels[c] * gates[c] * factor for c in indices(2 * PAIRS)]
        for pair in gl.static_range(PAIRS):
            target = buffers.out + (gatings[i].row * HEAD_DIM + gatings[i].channels[pair])
            store_global(target, (pack_bf16(results[2 * pair], results[2 * pair + 1]),), guard)
