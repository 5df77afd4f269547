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
def _sync_part(PARTS: gl.constexpr) -> None:
    THREADS: gl.constexpr = 32 * REDUCED_WARPS // PARTS
    if PARTS == 1:
        bar_sync(REDUCTION_BARRIER, THREADS)
    else:
        asm_volatile("bar.sync $1, $2;", ",r,n", (REDUCTION_BARRIER - thread_index() // THREADS, THREADS))


@gluon.jit
def cta_reduce_sum(values: Registers, scratch: gl.tensor, PARTS: gl.constexpr = 1) -> Registers:
    """Of up to four values, over the first sixteen warps, in a fixed order. It needs REDUCTION_BYTES at `scratch`.

    With `PARTS`, each half or quarter of them sums for itself. An SM shuffles for one warp at a time, so the values
    take a lane each and share their shuffles.
    """
    COUNT: gl.constexpr = padded(len(values))
    own = reduce_scatter([values[min(i, len(values) - 1)] for i in indices(COUNT)])
    for bit in gl.static_range(COUNT // 2, 5):
        own += shuffle_xor(own, 1 << bit)
    _sync_part(PARTS)  # the previous sums have been read
    place = lane_index() * REDUCED_WARPS + (thread_index() >> 5)
    store_shared(scratch + 4 * place, (as_word(own),), lane_index() < COUNT)
    _sync_part(PARTS)
    quarter = [as_float(word) for word in load_shared(scratch + (lane_index() & 4 * COUNT - 1) * 16, 4)]
    total = warp_reduce_sum((quarter[0] + quarter[1]) + (quarter[2] + quarter[3]), 2 - PARTS // 2)
    if COUNT * PARTS == 1:
        return (total,)
    else:
        own_quarter = 0 if PARTS == 1 else thread_index() >> 7
        return [as_float(shuffle(as_word(total), 4 * i + own_quarter)) for i in indices(len(values))]
