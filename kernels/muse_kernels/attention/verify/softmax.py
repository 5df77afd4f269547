"""A tile's softmax weights, worked out two at a time in FP16. A thread has 16 keys of two rows, in alternate words.

A score becomes a level from 0 to 1, which spans FP16's 31 binades. The level in fixed point is then the bit pattern of
its own weight. That exp2 is linear between powers of two: within 3% of a constant multiple of the real one.

Any reference near a row's maximum gives the same softmax. So a row keeps the offset of its levels until one of them
saturates, which makes the weight infinite. Only then is the maximum taken again. The offset is FP16
too, which is fine enough for scores of up to 10,000. Normalised keys keep them below 64 times the scale.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.splits import KVSplit
from muse_kernels.attention.verify.plan import DRAFTS, TILE_KEYS, VerifyPlan
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.numbers import add_fp16_pairs, fast_exp2, pack_fp16, prmt, unpack_fp16
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    as_word,
    asm_pure,
    asm_volatile,
    ballot,
    lane_index,
    shuffle_xor,
    thread_index,
    zero_registers,
)

BINADES = gl.constexpr(31)
MAXIMUM_LEVEL = gl.constexpr(20 / 31)  # leaves 11 binades above a row's maximum, and 20 below
LARGEST_FP16 = gl.constexpr(65504.0)  # the offset of a row that has seen no key: finite, so that it makes no NaN
# FP16's smallest numbers are their own bits times 2^-24. A product with this is a level in 64ths of a binade.
TO_FIXED_POINT = gl.constexpr(31 * 64 * 0x10001)
# Each half of $1, or minus infinity where |$2 + $3| > $4.
MASK_PAIR = gl.constexpr("""{
.reg .b32 seen;
add.f16x2 seen, $2, $3;
abs.f16x2 seen, seen;
set.le.u32.f16x2 seen, seen, $4;
lop3.b32 $0, seen, $1, 0xFC00FC00, 0xCA;
}""")
ROUND_DOWN_TO_PAIR = gl.constexpr("{ .reg .b16 half; cvt.rm.f16.f32 half, $1; mov.b32 $0, {half, half}; }")


class SoftmaxState(NamedTuple):
    """The running softmax of a thread's two rows."""

    offset: Registers  # the level of a score of zero, in both halves of a word
    row_sum: Registers  # this thread's share of the weights' sum
    acc: Registers  # the weighted values of both rows, as wgmma lays them out


@gluon.jit
def empty_softmax() -> SoftmaxState:
    offset = pack_fp16(LARGEST_FP16, LARGEST_FP16)
    return SoftmaxState((offset, offset), zero_registers(2), zero_registers(32))


@gluon.jit
def level_slope(scale: gl.tensor) -> gl.tensor:
    """Returns the level per unit of score, in both halves of a word. `scale` takes a score to powers of two."""
    slope = gl.minimum(scale * (1 / BINADES), LARGEST_FP16)
    return pack_fp16(slope, slope)


@gluon.jit
def reference_of(offset: gl.tensor) -> gl.tensor:
    """Returns the score that has weight 1, in powers of two and up to a constant."""
    return unpack_fp16((offset,))[0] * -BINADES


@gluon.jit
def _seen_range(token_position: gl.tensor, first_position: gl.tensor, WINDOW: gl.constexpr) -> Registers:
    """Finds the tile's keys that a token sees. Returns their middle, less this thread's first key, and their radius."""
    oldest = gl.maximum(token_position - (WINDOW - 1), 0)
    first = gl.maximum(oldest - first_position, 0).to(gl.float32)
    last = gl.minimum(token_position - first_position, TILE_KEYS).to(gl.float32)
    middle = 0.5 * (first + last) - (2 * (lane_index() & 3)).to(gl.float32)
    return pack_fp16(middle, middle - 1), pack_fp16(0.5 * (last - first), 0.5 * (last - first))


@gluon.jit
def masked_scores(scores: Registers, position: gl.tensor, split: KVSplit, plan: VerifyPlan) -> Registers:
    """Sets to minus infinity the scores of the keys that a row does not see, in the tile that starts at `position`."""
    WINDOW: gl.constexpr = plan.split.window if plan.split.window else 2**30
    if (position == split.length) | (position < gl.maximum(split.length + DRAFTS - WINDOW, 0)):
        first = split.length + (thread_index() >> 5 & 3) * 2
        seen = [_seen_range(first + row, position, WINDOW) for row in indices(2)]
        columns = [pack_fp16(-8.0 * j, -8.0 * j) for j in indices(8)]
        scores = [asm_pure(MASK_PAIR, ",r,r,r,r", (scores[i], columns[i // 2]) + seen[i % 2]) for i in indices(16)]
    return scores


@gluon.jit
def _exp2_from_bits(scores: gl.tensor, slope: gl.tensor, offset: gl.tensor) -> gl.tensor:
    level = asm_pure("fma.rn.sat.f16x2 $0, $1, $2, $3;", ",r,r,r", (scores, slope, offset))
    return asm_pure("mul.rn.f16x2 $0, $1, $2;", ",r,r", (level, TO_FIXED_POINT)) << 4


@gluon.jit
def _row_sum(weights: Registers) -> gl.tensor:
    for _ in gl.static_range(3):
        weights = [add_fp16_pairs(weights[2 * i], weights[2 * i + 1]) for i in indices(len(weights) // 2)]
    low, high = unpack_fp16(weights)
    return low + high


@gluon.jit
def _weights_and_sums(scores: Registers, slope: gl.tensor, offset: Registers) -> tuple[Registers, Registers]:
    weights = [_exp2_from_bits(scores[i], slope, offset[i % 2]) for i in indices(16)]
    return weights, [_row_sum([weights[2 * i + row] for i in indices(8)]) for row in indices(2)]


@gluon.jit
def _larger_halves(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    # This is volatile, or the compiler would hoist it out of the branch that is there to skip it.
    return asm_volatile("max.f16x2 $0, $1, $2;", ",r,r", (a, b))


@gluon.jit
def _row_maxima(scores: Registers) -> Registers:
    for _ in gl.static_range(3):
        scores = [_larger_halves(scores[i], scores[i + len(scores) // 2]) for i in indices(len(scores) // 2)]
    both = _larger_halves(prmt(scores[0], scores[1], 0x5410), prmt(scores[0], scores[1], 0x7632))
    for bit in gl.static_range(2):
        both = _larger_halves(both, as_word(shuffle_xor(as_float(both), 1 << bit)))
    return unpack_fp16((both,))


@gluon.jit
def _lowered_offset(offset: gl.tensor, row_max: gl.tensor, slope: gl.tensor) -> gl.tensor:
    """Lowers the offset to fit `row_max`. It rounds down, so that the maximum stays in range however large it is."""
    fitted = gl.maximum(MAXIMUM_LEVEL - row_max * unpack_fp16((slope,))[0], -LARGEST_FP16)
    return asm_pure(ROUND_DOWN_TO_PAIR, ",f", (gl.minimum(fitted, unpack_fp16((offset,))[0]),))


@gluon.jit
def _fitted_offsets(scores: Registers, slope: gl.tensor, state: SoftmaxState) -> Registers:
    maxima = _row_maxima(scores)
    return [_lowered_offset(state.offset[row], maxima[row], slope) for row in indices(2)]


@gluon.jit
def _rescaled(state: SoftmaxState, offset: Registers) -> SoftmaxState:
    decay = [fast_exp2(reference_of(state.offset[row]) - reference_of(offset[row])) for row in indices(2)]
    acc = [state.acc[i] * decay[i // 2 % 2] for i in indices(32)]
    return SoftmaxState(offset, [state.row_sum[row] * decay[row] for row in indices(2)], acc)


@gluon.jit
def softmax_weights(
    scores: Registers, slope: gl.tensor, state: SoftmaxState, is_first: gl.tensor
) -> tuple[Registers, SoftmaxState]:
    """Returns the FP16 weights as an A operand, and the state with their sum added."""
    if is_first:
        state = SoftmaxState(_fitted_offsets(scores, slope, state), state.row_sum, state.acc)
    weights, sums = _weights_and_sums(scores, slope, state.offset)
    if ballot(sums[0] + sums[1] == float("inf")) != 0:
        state = _rescaled(state, _fitted_offsets(scores, slope, state))
        weights, sums = _weights_and_sums(scores, slope, state.offset)
    return weights, SoftmaxState(state.offset, [state.row_sum[row] + sums[row] for row in indices(2)], state.acc)
