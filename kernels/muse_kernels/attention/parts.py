"""One head's partial results, which a warp merges in a fixed order with a small MMA.

In memory a part is its normalised channels in FP16, and the log2 of its weights' sum. Word 4g + t has the channels
16t + 2g and the next, which suits the accumulators of both kernels that write parts.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.problem import NO_SCORE, PART_WORDS
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_shared, store_shared
from muse_kernels.hopper.mma import mma
from muse_kernels.hopper.numbers import fast_exp2, fast_log2, fast_reciprocal, pack_fp16
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    as_word,
    lane_index,
    shuffle_xor,
    warp_reduce_sum,
    zero_registers,
)

NO_PART = gl.constexpr(2 * NO_SCORE.value)  # below even a split that had no keys
LEAST_TOTAL = gl.constexpr(1e-30)  # such a split divides by this in place of zero
LSE_AT = gl.constexpr(4 * PART_WORDS)  # in shared memory, after the channels
PART_PITCH = gl.constexpr(256)  # bytes from part to part, in a table in shared memory that holds nothing else


class Part(NamedTuple):
    """A lane's two channels of a partial result, and the log2 of the part's total weight."""

    low: gl.tensor
    high: gl.tensor
    lse: gl.tensor


@gluon.jit
def part_channel() -> gl.tensor:
    """Returns the first of the two adjacent channels that this lane has of a part."""
    return (lane_index() & 3) * 16 + (lane_index() >> 2) * 2


@gluon.jit
def merge_parts(vectors: Registers, lse: Registers) -> Part:
    """Merges the warp's parts into one. Lane 4g + t gives words 4g to 4g + 3 of parts t, t + 4 and so on."""
    reference = lse[0]
    for i in gl.static_range(1, len(lse)):
        reference = gl.maximum(reference, lse[i])
    for bit in gl.static_range(2):
        reference = gl.maximum(reference, shuffle_xor(reference, 1 << bit))
    weights = [fast_exp2(part_lse - reference) for part_lse in lse]
    # A word's two channels lie along K. B's even columns take the first, and its odd ones the second.
    b = [pack_fp16(weight, 0.0) << (lane_index() & 4) * 4 for weight in weights] + (0,)  # type: ignore[operator]
    sums = [zero_registers(4) for _ in indices(2)]
    total = weights[0]
    vectors = vectors + ((0, 0, 0, 0),)
    for i in gl.static_range(0, len(lse), 2):
        a = [[vectors[i + j // 2][2 * half + j % 2] for j in indices(4)] for half in indices(2)]
        sums = [mma(sums[half], a[half], b[i], b[i + 1], "f16") for half in indices(2)]
    for i in gl.static_range(1, len(lse)):
        total += weights[i]
    total = warp_reduce_sum(total, 2)
    sums = [gl.where(lane_index() & 2 == 0, sums[0][i], sums[1][i]) for i in indices(4)]
    low, high = [gl.where(lane_index() & 1 == 0, sums[i], sums[2 + i]) * fast_reciprocal(total) for i in indices(2)]
    return Part(low, high, reference + fast_log2(total))


@gluon.jit
def merge_pair(first: Part, second: Part) -> Part:
    reference = gl.maximum(first.lse, second.lse)
    a = fast_exp2(first.lse - reference)
    b = fast_exp2(second.lse - reference)
    inverse = fast_reciprocal(a + b)
    low = (a * first.low + b * second.low) * inverse
    high = (a * first.high + b * second.high) * inverse
    return Part(low, high, reference + fast_log2(a + b))


@gluon.jit
def stored_part(table: gl.tensor, index: gl.tensor, PITCH: gl.constexpr) -> gl.tensor:
    """Returns a part's address in shared memory. Four parts are read at once, so each starts on other banks."""
    gl.static_assert(PITCH % 128 == 0)
    return table + index * PITCH + (index & 3) * 32


@gluon.jit
def store_part(address: gl.tensor, part: Part) -> None:
    store_shared(address + 4 * lane_index(), (pack_fp16(part.low, part.high),), True)
    store_shared(address + LSE_AT, (as_word(part.lse),), lane_index() == 0)


@gluon.jit
def merge_stored_parts(table: gl.tensor, COUNT: gl.constexpr, PITCH: gl.constexpr) -> Part:
    gl.static_assert(COUNT % 4 == 0)
    rows = [stored_part(table, lane_index() & 3, PITCH) + 4 * i * PITCH for i in indices(COUNT // 4)]
    lse = [as_float(load_shared(row + LSE_AT, 1)[0]) for row in rows]
    return merge_parts([load_shared(row + (lane_index() >> 2) * 16, 4) for row in rows], lse)
