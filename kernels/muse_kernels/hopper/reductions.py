"""Reductions over a warp in one instruction, and over sixteen warps."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices, padded
from muse_kernels.hopper.memory import load_shared, store_shared
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    as_word,
    asm_volatile,
    bar_sync,
    lane_index,
    shuffle,
    shuffle_xor,
    thread_index,
    warp_reduce_sum,
)

REDUCTION_BARRIER = gl.constexpr(15)
REDUCED_WARPS = gl.constexpr(16)
REDUCTION_BYTES = 4 * 4 * REDUCED_WARPS.value


@gluon.jit
def redux(word: gl.tensor, OPERATION: gl.constexpr) -> gl.tensor:
    return asm_volatile("redux.sync." + OPERATION + ".s32 $0, $1, -1;", ",r", (word,))


@gluon.jit
def in_integer_order(word: gl.tensor) -> gl.tensor:
    """A float's bits <-> an integer that compares as the float does."""
    return word ^ (word >> 31 & 0x7FFFFFFF)


@gluon.jit
def warp_reduce_max(value: gl.tensor) -> gl.tensor:
    return as_float(in_integer_order(redux(in_integer_order(as_word(value)), "max")))


@gluon.jit
def reduce_scatter(values: Registers) -> gl.tensor:
    """Of one, two or four values: lane i gets the sum of value i over that many neighbouring lanes."""
    gl.static_assert(len(values) == padded(len(values)) and len(values) <= 4)
    for bit in gl.static_range(len(values) // 2):
        is_odd = lane_index() >> bit & 1 == 1
        pairs = [(values[2 * i], values[2 * i + 1]) for i in indices(len(values) // 2)]
        sent = [shuffle_xor(gl.where(is_odd, pair[0], pair[1]), 1 << bit) for pair in pairs]
        values = [gl.where(is_odd, pairs[i][1], pairs[i][0]) + sent[i] for i in indices(len(pairs))]
    return values[0]


@gluon.jit
def cta_reduce_sum(values: Registers, scratch: gl.tensor) -> Registers:
    """Of up to four values, over the first sixteen warps, in a fixed order. It needs REDUCTION_BYTES at `scratch`.

    An SM shuffles for one warp at a time, so the values take a lane each and share their shuffles.
    """
    COUNT: gl.constexpr = padded(len(values))
    own = reduce_scatter([values[min(i, len(values) - 1)] for i in indices(COUNT)])
    for bit in gl.static_range(COUNT // 2, 5):
        own += shuffle_xor(own, 1 << bit)
    bar_sync(REDUCTION_BARRIER, 32 * REDUCED_WARPS)  # the previous sums have been read
    place = lane_index() * REDUCED_WARPS + (thread_index() >> 5)
    store_shared(scratch + 4 * place, (as_word(own),), lane_index() < COUNT)
    bar_sync(REDUCTION_BARRIER, 32 * REDUCED_WARPS)
    quarter = [as_float(word) for word in load_shared(scratch + (lane_index() & 4 * COUNT - 1) * 16, 4)]
    total = warp_reduce_sum((quarter[0] + quarter[1]) + (quarter[2] + quarter[3]), 2)
    return (total,) if COUNT == 1 else [as_float(shuffle(as_word(total), 4 * i)) for i in indices(len(values))]
