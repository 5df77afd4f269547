"""One warp's round: a few blocks of K, with the weights in registers and x in the warp's own shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.copies import cp_async_16, cp_async_16_zfill, cp_async_commit, cp_async_wait
from muse_kernels.hopper.memory import ldmatrix, load_global, load_shared, load_shared_half, stream_vector
from muse_kernels.hopper.mma import mma
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    ballot,
    bfind,
    lane_index,
    no_unroll,
    shuffle,
    sync_warp,
)
from muse_kernels.hopper.wgmma import swizzle_128b
from muse_kernels.projections.blocks import (
    BLOCK_K,
    ESCAPES_AT,
    ROW_BLOCK_WORDS,
    WARP_LOAD_BYTES,
    decode_strip,
    escape_slots,
    strip_vectors,
)
from muse_kernels.projections.direct.plan import GROUP_BYTES, STRIP_ROWS, DirectBuffers, DirectPlan, first_strip


class Round(NamedTuple):
    vectors: Registers  # for each block, its strips' one after another
    escape: gl.tensor  # every eight lanes have the slots of one strip of one block


@gluon.jit
def _request_x(area: gl.tensor, block: gl.tensor, tokens: gl.tensor, buffers: DirectBuffers, plan: DirectPlan) -> None:
    """Copies a round's x, with zeros past K. Absent tokens are left as they are, since their sums are not stored."""
    row = lane_index() >> 3
    lane_x = buffers.x + ((row * plan.k_blocks + block) * BLOCK_K + (lane_index() & 7) * 8)
    for d in gl.static_range(plan.depth):
        for i in gl.static_range(2 * plan.groups):
            target = area + swizzle_128b(i % 2 * 4 + row, lane_index()) + (d * plan.groups + i // 2) * GROUP_BYTES
            source = lane_x + (4 * i * plan.k_blocks + d) * BLOCK_K
            exists = 4 * i + row < tokens
            if plan.is_ragged:
                cp_async_16_zfill(target, source, exists & (block + d < plan.k_blocks))
            else:
                cp_async_16(target, source, exists)
    cp_async_commit()


@gluon.jit
def _block_words(block: gl.tensor, later: gl.tensor, buffers: DirectBuffers, plan: DirectPlan) -> gl.tensor:
    """Returns the address of the weights' block `block + later`. Past K it gives the last block again."""
    if plan.is_ragged:
        block = gl.minimum(block + later, plan.k_blocks - 1)
        later = 0
    first = buffers.weights.words + ((first_strip(plan) >> 2) * plan.k_blocks + block) * (plan.block_bytes // 4)
    return first + later * (plan.block_bytes // 4)


@gluon.jit
def _load_strips(block: gl.tensor, later: gl.constexpr, buffers: DirectBuffers, plan: DirectPlan) -> Registers:
    """Loads this lane's vectors of the CTA's strips in the block `block + later`."""
    VECTORS: gl.constexpr = strip_vectors(plan.block_bytes)
    lane_offset = (first_strip(plan) & 3) * (VECTORS * WARP_LOAD_BYTES // 4) + 4 * lane_index()
    words = _block_words(block, later, buffers, plan) + lane_offset
    return [stream_vector(words + v * (WARP_LOAD_BYTES // 4)) for v in indices(plan.strips * VECTORS)]


@gluon.jit
def _load_rows(block: gl.tensor, later: gl.constexpr, buffers: DirectBuffers, plan: DirectPlan) -> Registers:
    """Loads those strips from row-major weights. Lane 4g + t takes vectors t and t + 4 of rows 2g and 2g + 1.

    That is not the MMA's order along K, but any order will do if x has the same.
    """
    block = gl.minimum(block + later, plan.k_blocks - 1) if plan.is_ragged else block + later
    rows = [(first_strip(plan) + strip) * STRIP_ROWS + 2 * (lane_index() >> 2) for strip in indices(plan.strips)]
    if plan.n % (plan.strips * STRIP_ROWS) != 0:
        rows = [gl.minimum(row, plan.n - 2) for row in rows]
    ROW_WORDS: gl.constexpr = plan.k_blocks * ROW_BLOCK_WORDS
    starts = [
        buffers.weights.words + (row * ROW_WORDS + block * ROW_BLOCK_WORDS + 4 * (lane_index() & 3)) for row in rows
    ]
    return [stream_vector(starts[v // 4] + v // 2 % 2 * ROW_WORDS + v % 2 * 16) for v in indices(4 * plan.strips)]


@gluon.jit
def load_round(area: gl.tensor, block: gl.tensor, tokens: gl.tensor, buffers: DirectBuffers, plan: DirectPlan) -> Round:
    SLOTS: gl.constexpr = escape_slots(plan.block_bytes)
    _request_x(area, block, tokens, buffers, plan)
    if plan.is_row_major:
        vectors = [_load_rows(block, d, buffers, plan) for d in indices(plan.depth)]
    else:
        vectors = [_load_strips(block, d, buffers, plan) for d in indices(plan.depth)]
    escape = gl.to_tensor(0)
    if SLOTS > 0:
        gl.static_assert(plan.depth * plan.strips <= 4, "a lane has one escape slot")
        strip, index, slot = first_strip(plan) & 3, lane_index() >> 3, lane_index() & 7
        slots = _block_words(block, index >> plan.strips - 1, buffers, plan) + ESCAPES_AT // 4
        exists = (index < plan.depth * plan.strips) & (slot < SLOTS)
        escape = load_global(slots + ((strip + (index & plan.strips - 1)) * SLOTS + slot), exists, (0,))[0]
    sync_warp()  # or the assembler would hold some loads back until the first have arrived
    return Round(vectors, escape)


@gluon.jit
def _add_strip(acc: Registers, vectors: Registers, STRIP: gl.constexpr, b: Registers, plan: DirectPlan) -> Registers:
    VECTORS: gl.constexpr = strip_vectors(plan.block_bytes)
    a = [vectors[STRIP * VECTORS + i // 4][i % 4] for i in indices(4 * VECTORS)]
    if escape_slots(plan.block_bytes):
        a = decode_strip(a)
    if plan.is_row_major:  # from each row's eight words, to the two rows' words in turn
        a = [a[i % 2 * 8 + i // 2] for i in indices(16)]
    for j in gl.static_range(4):
        operand = [a[4 * j + i] for i in indices(4)]
        acc = [mma(acc[g], operand, b[g][2 * j], b[g][2 * j + 1], "bf16") for g in indices(plan.groups)]
    return acc


@gluon.jit
def _corrected(
    acc: Registers, x: Registers, weight: gl.tensor, decoded: gl.tensor, row: gl.tensor, STRIP: gl.constexpr
) -> Registers:
    """Puts `weight` in place of `decoded` in one MMA's sums, if `row` is one of this lane's two in that strip."""
    return [
        gl.where(row == 2 * STRIP + i // 2, gl.fma(weight, x[i % 2], gl.fma(-decoded, x[i % 2], acc[i])), acc[i])
        for i in indices(4)
    ]


@gluon.jit
def _with_escape(acc: Registers, escape: gl.tensor, index: gl.tensor, area: gl.tensor, plan: DirectPlan) -> Registers:
    """Corrects the sums for one escape.

    It takes out the product of what was decoded in the escape's place, and only then adds the escape's own product,
    which may be far smaller.
    """
    gl.static_assert(plan.strips <= 2)
    weight = as_float(escape & -0x10000)
    decoded = as_float(escape & -0x78010000 | 0x38000000)
    at = area + (index >> plan.strips - 1) * (plan.groups * GROUP_BYTES) + (escape >> 5 & 3) * 4 + (escape & 1) * 2
    rows = [at + swizzle_128b((lane_index() & 3) * 2 + i, escape >> 2) for i in indices(2)]
    x = [[as_float(load_shared_half(row + g * GROUP_BYTES) << 16) for row in rows] for g in indices(plan.groups)]
    escape_row = gl.where(escape >> 7 & 7 == lane_index() >> 2, (index & plan.strips - 1) * 2 + (escape >> 1 & 1), -1)
    return [
        [_corrected(acc[s][g], x[g], weight, decoded, escape_row, s) for g in indices(plan.groups)]
        for s in indices(plan.strips)
    ]


@gluon.jit
def _x_operands(area: gl.tensor, OFFSET: gl.constexpr, plan: DirectPlan) -> Registers:
    """Returns the B operands of a block's four MMAs for a group of tokens, in the weights' order along K."""
    lane = lane_index()
    if plan.is_row_major:
        halves = [load_shared(area + swizzle_128b(lane >> 2, 4 * h + (lane & 3)) + OFFSET, 4) for h in indices(2)]
    else:
        halves = [ldmatrix(area + swizzle_128b(lane & 7, 4 * h + (lane >> 3)) + OFFSET) for h in indices(2)]
    return halves[0] + halves[1]


@gluon.jit
def add_round(acc: Registers, loaded: Round, area: gl.tensor, plan: DirectPlan) -> Registers:
    """Adds a round's products to `acc`, which has an accumulator for each strip and each group of tokens."""
    cp_async_wait(0)
    sync_warp()
    for d in gl.static_range(plan.depth):
        offsets = [(d * plan.groups + g) * GROUP_BYTES for g in indices(plan.groups)]
        b = [_x_operands(area, offset, plan) for offset in offsets]
        acc = [_add_strip(acc[s], loaded.vectors[d], s, b, plan) for s in indices(plan.strips)]
    if escape_slots(plan.block_bytes):
        pending = ballot(loaded.escape != 0)
        while pending != 0:
            no_unroll()
            lane = bfind(pending)
            acc = _with_escape(acc, shuffle(loaded.escape, lane), lane >> 3, area, plan)
            pending ^= 1 << lane
    sync_warp()
    return acc
