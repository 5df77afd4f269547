"""Gluon, one thread at a time.

The tuned kernels use no block tensors. A scalar that comes out of inline PTX is one register of
each thread, and a tuple of scalars is an array of registers, so these functions give CUDA's
programming model: each thread addresses memory itself, and warps branch independently. Gluon's
own scalar stores assume that all threads agree, so such kernels write memory only through PTX.
"""

from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices

Registers: TypeAlias = gl.tuple  # of scalars


@gluon.jit
def asm_pure(PTX: gl.constexpr, OPERANDS: gl.constexpr, values: Registers) -> gl.tensor:
    """Runs PTX whose result `$0` depends on its operands alone, so the compiler may move or drop it."""
    return gl.inline_asm_elementwise(PTX, "=r" + OPERANDS, values, gl.int32, True, 1)


@gluon.jit
def asm_volatile(PTX: gl.constexpr, OPERANDS: gl.constexpr, values: Registers) -> gl.tensor:
    """Runs PTX that stays in order with every other effect. `$0` is its result, if it has one."""
    return gl.inline_asm_elementwise(PTX, "=r" + OPERANDS, values, gl.int32, False, 1)


@gluon.jit
def opaque(word: gl.tensor) -> gl.tensor:
    """Hides a value from the compiler, so that a loop with this trip count is not unrolled.

    Code is fetched cold, so an unrolled loop costs more than it saves.
    """
    return asm_pure("mov.b32 $0, $1;", ",r", (word,))


@gluon.jit
def no_unroll() -> None:
    """Tells the assembler not to unroll the loop that this is in."""
    asm_volatile('.pragma "nounroll";', "", ())


@gluon.jit
def thread_index() -> gl.tensor:
    return asm_pure("mov.u32 $0, %tid.x;", "", ())


@gluon.jit
def lane_index() -> gl.tensor:
    return asm_pure("mov.u32 $0, %laneid;", "", ())


@gluon.jit
def as_float(word: gl.tensor) -> gl.tensor:
    return word.to(gl.float32, bitcast=True)


@gluon.jit
def as_word(value: gl.tensor) -> gl.tensor:
    return value.to(gl.int32, bitcast=True)


@gluon.jit
def zero_registers(COUNT: gl.constexpr) -> Registers:
    return [gl.to_tensor(0.0) for _ in indices(COUNT)]


@gluon.jit
def selected(condition: gl.tensor, chosen: Registers, otherwise: Registers) -> Registers:
    """Does what `gl.where` does, for arrays of registers."""
    return [gl.where(condition, chosen[i], otherwise[i]) for i in indices(len(chosen))]


@gluon.jit
def shuffle(word: gl.tensor, lane: gl.tensor) -> gl.tensor:
    return asm_volatile("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", ",r,r", (word, lane))


@gluon.jit
def pinned(word: gl.tensor) -> gl.tensor:
    """Returns `word` in a form that the assembler must keep in a register, and cannot work out again in a loop."""
    return shuffle(word, lane_index())


@gluon.jit
def warp_index() -> gl.tensor:
    """The index goes through a shuffle, from which the assembler learns that all lanes agree."""
    return shuffle(thread_index() >> 5, 0)


@gluon.jit
def shuffle_xor(value: gl.tensor, LANE_BITS: gl.constexpr) -> gl.tensor:
    """Returns the FP32 `value` of the lane whose index differs from this one's in `LANE_BITS`."""
    return as_float(asm_volatile("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", ",r,n", (as_word(value), LANE_BITS)))


@gluon.jit
def warp_reduce_sum(value: gl.tensor, LOG2_LANES: gl.constexpr) -> gl.tensor:
    for bit in gl.static_range(LOG2_LANES):
        value += shuffle_xor(value, 1 << bit)
    return value


@gluon.jit
def warp_prefix_sum(word: gl.tensor) -> gl.tensor:
    """Sums `word` over this lane and those below it."""
    for bit in gl.static_range(5):
        word = asm_volatile(
            "{ .reg .b32 t; .reg .pred p; shfl.sync.up.b32 t|p, $1, $2, 0, -1; @p add.s32 t, t, $1; mov.b32 $0, t; }",
            ",r,n",
            (word, 1 << bit),
        )
    return word


@gluon.jit
def ballot(condition: gl.tensor) -> gl.tensor:
    return asm_volatile("vote.sync.ballot.b32 $0, $1, -1;", ",b", (condition,))


@gluon.jit
def popc(word: gl.tensor) -> gl.tensor:
    return asm_pure("popc.b32 $0, $1;", ",r", (word,))


@gluon.jit
def lanes_below(lanes: gl.tensor) -> gl.tensor:
    """Counts the lanes in the mask `lanes` that come before this thread's."""
    return popc(lanes & (1 << lane_index()) - 1)


@gluon.jit
def bfind(word: gl.tensor) -> gl.tensor:
    """Returns the index of the highest set bit, or -1 if `word` is zero."""
    return asm_pure("bfind.u32 $0, $1;", ",r", (word,))


@gluon.jit
def sync_warp() -> None:
    asm_volatile("bar.warp.sync -1;", "", ())


@gluon.jit
def after_loads(word: gl.tensor) -> gl.tensor:
    """Gives every lane the first lane's `word`, which the assembler may wait for only after all earlier loads issue."""
    sync_warp()
    return shuffle(word, 0)


@gluon.jit
def bar_sync(BARRIER: gl.constexpr, THREADS: gl.constexpr) -> None:
    """Barriers 0 to 7 are left to Gluon."""
    asm_volatile("bar.sync $1, $2;", ",n,n", (BARRIER, THREADS))


@gluon.jit
def sync_warpgroup(FIRST_BARRIER: gl.constexpr, warp: gl.tensor) -> None:
    """Synchronises the four warps of this warp's warpgroup. Warpgroup i uses barrier `FIRST_BARRIER + i`."""
    asm_volatile("bar.sync $1, 128;", ",r", (FIRST_BARRIER + (warp >> 2),))


@gluon.jit
def bar_arrive(BARRIER: gl.constexpr, THREADS: gl.constexpr) -> None:
    """Counts toward the others' `bar_sync`, without waiting."""
    asm_volatile("bar.arrive $1, $2;", ",n,n", (BARRIER, THREADS))


@gluon.jit
def elect_one() -> gl.tensor:
    """Returns true in one lane. In a branch on it, the assembler issues bulk copies with no loop over the lanes."""
    return asm_volatile("{ .reg .pred p; elect.sync _|p, -1; selp.b32 $0, 1, 0, p; }", "", ()) != 0


@gluon.jit
def red_release_add(counter: gl.tensor, amount: gl.tensor, guard: gl.tensor) -> None:
    """Whoever acquires the new count sees every write that this thread has made or seen."""
    asm_volatile("@$3 red.release.gpu.global.add.u32 [$1], $2;", ",l,r,b", (counter, amount, guard))


@gluon.jit
def atomic_inc(counter: gl.tensor, ORDERING: gl.constexpr) -> gl.tensor:
    """Adds one to a counter in global memory, for the whole warp. The result is the count before."""
    PTX: gl.constexpr = "@$2 atom." + ORDERING + ".gpu.global.add.u32 $0, [$1], 1;"
    return shuffle(asm_volatile(PTX, ",l,b", (counter, lane_index() == 0)), 0)
