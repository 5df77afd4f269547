"""Reductions over a warp in one instruction, and over sixteen warps."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_shared, store_shared
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    as_word,
    asm_volatile,
    bar_sync,
    lane_index,
    thread_index,
    warp_reduce_sum,
)

REDUCTION_BARRIER = gl.constexpr(15)
REDUCED_WARPS = gl.constexpr(16)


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
def cta_reduce_sum(values: Registers, scratch: gl.tensor) -> Registers:
    """Over the first sixteen warps, in a fixed order. Each value needs 64 bytes of shared memory at `scratch`."""
    values = [warp_reduce_sum(value, 5) for value in values]
    bar_sync(REDUCTION_BARRIER, 32 * REDUCED_WARPS)  # the previous sums have been read
    for i in gl.static_range(len(values)):
        store_shared(
            scratch + (i * REDUCED_WARPS + (thread_index() >> 5)) * 4, (as_word(values[i]),), lane_index() == 0
        )
    bar_sync(REDUCTION_BARRIER, 32 * REDUCED_WARPS)
    words = [load_shared(scratch + (i * REDUCED_WARPS + (lane_index() & 15)) * 4, 1)[0] for i in indices(len(values))]
    return [warp_reduce_sum(as_float(word), 4) for word in words]
