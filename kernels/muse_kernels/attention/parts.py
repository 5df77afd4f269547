"""A query's partial result over some keys, and how several are merged, always in a fixed order.

`merged` is for the parts that one thread holds. `merged_by_warp` does the same for parts that lie across a warp.

Between Muse Spark's warps and CTAs, a part travels as its normalised channels in FP16 and its log-sum-exp. Word 4g + t
has the channels 16t + 2g and the next, which suits the accumulators of both kernels that write parts.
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
LEAST_WEIGHT = gl.constexpr(1e-30)  # such a split divides by this in place of zero
LSE_AT = gl.constexpr(4 * PART_WORDS)  # in shared memory, after the channels
STORED_PART_BYTES = gl.constexpr(LSE_AT + 4)
ROW_PART_PITCH = gl.constexpr(LSE_AT + 16)  # bytes between the parts of consecutive rows, which keeps vectors aligned
PART_PITCH = gl.constexpr(256)  # bytes from part to part, in a table in shared memory that holds nothing else


class Sums(NamedTuple):
    """A thread's channels of a query, summed over some keys with weights of 2^(score - best)."""

    best: gl.tensor
    weight: gl.tensor
    channels: Registers


@gluon.jit
def merged(parts: Registers) -> Sums:
    best = parts[0].best
    for i in gl.static_range(1, len(parts)):
        best = gl.maximum(best, parts[i].best)
    weight, channels = 0.0, zero_registers(len(parts[0].channels))
    for i in gl.static_range(len(parts)):
        decay = fast_exp2(parts[i].best - best)
        weight += decay * parts[i].weight
        channels = [channels[c] + decay * parts[i].channels[c] for c in indices(len(channels))]
    return Sums(best, weight, channels)


@gluon.jit
def normalised(sums: Sums) -> Sums:
    """Scales the sums to a weight of one, so that `best` is the log-sum-exp."""
    weight = gl.maximum(sums.weight, LEAST_WEIGHT)
    inverse = fast_reciprocal(weight)
    return Sums(sums.best + fast_log2(weight), gl.to_tensor(1.0), [value * inverse for value in sums.channels])


@gluon.jit
def as_words(part: Sums) -> Registers:
    """Packs a normalised part's channels in FP16 pairs."""
    return [pack_fp16(part.channels[2 * i], part.channels[2 * i + 1]) for i in indices(len(part.channels) // 2)]


@gluon.jit
def part_channel() -> gl.tensor:
    """Returns the first of this lane's two adjacent channels, where a warp has a word of a part in each lane."""
    return (lane_index() & 3) * 16 + (lane_index() >> 2) * 2


@gluon.jit
def merged_by_warp(vectors: Registers, lse: Registers) -> Sums:
    """Merges parts with a small MMA. Lane 4g + t gives words 4g to 4g + 3 of parts t, t + 4 and so on."""
    best = lse[0]
    for i in gl.static_range(1, len(lse)):
        best = gl.maximum(best, lse[i])
    for bit in gl.static_range(2):
        best = gl.maximum(best, shuffle_xor(best, 1 << bit))
    weights = [fast_exp2(part_lse - best) for part_lse in lse]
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
    return Sums(best, total, [gl.where(lane_index() & 1 == 0, sums[i], sums[2 + i]) for i in indices(2)])


@gluon.jit
def stored_part(table: gl.tensor, index: gl.tensor, PITCH: gl.constexpr) -> gl.tensor:
    """Returns a part's address in shared memory. Four parts are read at once, so each starts on other banks."""
    gl.static_assert(PITCH % 128 == 0)
    return table + index * PITCH + (index & 3) * 32


@gluon.jit
def store_part(address: gl.tensor, sums: Sums, first_word: gl.tensor) -> None:
    """Stores this lane's words of a part. The lane that has the first word also stores the log-sum-exp."""
    part = normalised(sums)
    store_shared(address + 4 * first_word, as_words(part), True)
    store_shared(address + LSE_AT, (as_word(part.best),), first_word == 0)


@gluon.jit
def merge_stored_parts(table: gl.tensor, COUNT: gl.constexpr, PITCH: gl.constexpr) -> Sums:
    gl.static_assert(COUNT % 4 == 0)
    rows = [stored_part(table, lane_index() & 3, PITCH) + 4 * i * PITCH for i in indices(COUNT // 4)]
    lse = [as_float(load_shared(row + LSE_AT, 1)[0]) for row in rows]
    return merged_by_warp([load_shared(row + (lane_index() >> 2) * 16, 4) for row in rows], lse)
