"""out = x @ W.T for up to 32 tokens, in one launch of many small CTAs.

There is no ring to set up. A warp's first instructions load its weights straight into the registers in which they are
decoded, and `mma.sync` multiplies them. The warps of a CTA, and the CTAs of a cluster, have the same rows and share out
K. Their sums are added in a fixed order.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import mbarrier_wait
from muse_kernels.hopper.clusters import cluster_arrive, cluster_wait, open_inbox_barrier, st_async
from muse_kernels.hopper.compile_time import compile_time, indices
from muse_kernels.hopper.launch import grid_dependency_sync, launch_kernel
from muse_kernels.hopper.memory import (
    keep_shared,
    load_shared,
    reserve_shared,
    shared_base,
    store_global,
    store_shared,
)
from muse_kernels.hopper.numbers import pack_bf16
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    as_word,
    bar_sync,
    lane_index,
    no_unroll,
    opaque,
    thread_index,
    zero_registers,
)
from muse_kernels.projections.blocks import Blocks
from muse_kernels.projections.direct.plan import (
    GROUP_TOKENS,
    STRIP_ROWS,
    TILE_SUMS_BYTES,
    DirectBuffers,
    DirectPlan,
    DirectTiling,
    first_strip,
    plan_direct,
    split_rank,
)
from muse_kernels.projections.direct.rounds import add_round, load_round
from muse_kernels.projections.outputs import load_bias, load_factors, nearest_word

SUMS_BARRIER = gl.constexpr(8)


@gluon.jit
def _inbox_barrier(plan: DirectPlan) -> gl.tensor:
    return shared_base() + plan.inbox_barrier


@gluon.jit
def _open_tile_inboxes(plan: DirectPlan) -> None:
    """A tile is a strip by a group of tokens. The CTAs of a cluster own the tiles in turn."""
    tiles = (plan.strips * plan.groups + plan.splits - 1 - split_rank(plan)) // plan.splits
    open_inbox_barrier(_inbox_barrier(plan), tiles * (plan.splits * TILE_SUMS_BYTES))
    cluster_arrive()


@gluon.jit
def _sum_of_vectors(address: gl.tensor, COUNT: gl.constexpr, PITCH: gl.constexpr) -> Registers:
    vectors = [[as_float(word) for word in load_shared(address + i * PITCH, 4)] for i in indices(COUNT)]
    sums = vectors[0]
    for later in gl.static_range(1, COUNT):
        sums = [sums[i] + vectors[later][i] for i in indices(4)]
    return sums


@gluon.jit
def _store_sums(sums: Registers, tile: gl.tensor, tokens: gl.tensor, buffers: DirectBuffers, plan: DirectPlan) -> None:
    """For each of two tokens a lane has two adjacent columns, or the halves of one in FP32."""
    column = (first_strip(plan) + tile // plan.groups) * (STRIP_ROWS // 2) + (lane_index() >> 2)
    IS_RAGGED: gl.constexpr = plan.n * plan.parts % (plan.strips * STRIP_ROWS) != 0
    column, exists = nearest_word(column, plan.n * plan.parts // 2, IS_RAGGED)
    factors = load_factors(buffers.weights, column)
    if buffers.bias is not None:
        bias = load_bias(buffers.bias, column, plan.parts)
    for i in gl.static_range(2):
        outputs = [sums[2 * half + i] * factors[half] for half in indices(2)]
        if plan.parts == 2:
            outputs = [outputs[0] + outputs[1]]
        if buffers.bias is not None:
            outputs = [outputs[j] + bias[j] for j in indices(len(outputs))]
        word = pack_bf16(outputs[0], outputs[1]) if plan.parts == 1 else as_word(outputs[0])
        token = tile % plan.groups * GROUP_TOKENS + (lane_index() & 3) * 2 + i
        store_global(buffers.out + (token * (plan.n * plan.parts // 2) + column), (word,), (token < tokens) & exists)


@gluon.jit
def _finish_tile(tile: gl.tensor, tokens: gl.tensor, buffers: DirectBuffers, plan: DirectPlan) -> None:
    sums = _sum_of_vectors(shared_base() + 16 * thread_index(), gl.num_warps(), plan.warp_bytes)
    if plan.splits > 1:
        owner = tile % plan.splits
        rank = split_rank(plan)
        barrier = _inbox_barrier(plan)
        inbox = shared_base() + plan.inboxes + (tile - owner) * TILE_SUMS_BYTES + 16 * lane_index()
        st_async(owner, inbox + rank * TILE_SUMS_BYTES, [as_word(value) for value in sums], barrier, True)
        if owner == rank:
            mbarrier_wait(barrier, 0)
            _store_sums(_sum_of_vectors(inbox, plan.splits, TILE_SUMS_BYTES), tile, tokens, buffers, plan)
    else:
        _store_sums(sums, tile, tokens, buffers, plan)


@gluon.jit(do_not_specialize=["tokens"])
def _direct_kernel(buffers: DirectBuffers, tokens: gl.tensor, plan: DirectPlan) -> None:
    TILES: gl.constexpr = plan.strips * plan.groups
    ROUND_BLOCKS: gl.constexpr = gl.num_warps() * plan.depth
    gl.static_assert(gl.num_warps() >= TILES, "each tile needs a warp to finish it")
    shared = reserve_shared(plan.shared_bytes)
    warp = thread_index() >> 5
    area = shared_base() + warp * plan.warp_bytes
    block = split_rank(plan) * (plan.rounds * ROUND_BLOCKS) + warp * plan.depth
    grid_dependency_sync()
    loaded = load_round(area, block, tokens, buffers, plan)
    if plan.splits > 1:
        _open_tile_inboxes(plan)
    acc = [[zero_registers(4) for _ in indices(plan.groups)] for _ in indices(plan.strips)]
    for done in range(1, (opaque(plan.rounds) if plan.rounds > 1 else 1) + 1):
        no_unroll()
        acc = add_round(acc, loaded, area, plan)
        if done < plan.rounds:
            loaded = load_round(area, block + done * ROUND_BLOCKS, tokens, buffers, plan)
    for tile in gl.static_range(TILES):
        words = [as_word(value) for value in acc[tile // plan.groups][tile % plan.groups]]
        store_shared(area + tile * TILE_SUMS_BYTES + 16 * lane_index(), words, True)
    if plan.splits > 1:
        cluster_wait()
    bar_sync(SUMS_BARRIER, 32 * gl.num_warps())
    if warp < TILES:
        _finish_tile(warp, tokens, buffers, plan)
    keep_shared(shared)


def direct_linear(
    x: torch.Tensor, weights: Blocks, n: int, parts: int, tiling: DirectTiling, bias: torch.Tensor | None = None
) -> torch.Tensor:
    words = x.new_empty(len(x), n * parts // 2, dtype=torch.int32)
    buffers = DirectBuffers(weights=weights, x=x, out=words, bias=bias)
    plan = plan_direct(n, parts, weights, tiling)
    grid = (triton.cdiv(n * parts, STRIP_ROWS.value * tiling.strips),)
    options = {"num_warps": tiling.warps, "maxnreg": tiling.registers}
    launch_kernel(_direct_kernel, grid, buffers, len(x), compile_time(plan), cluster=tiling.splits, **options)
    return words.view(torch.bfloat16 if parts == 1 else torch.float32)
