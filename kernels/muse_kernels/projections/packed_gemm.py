"""out = x @ W.T for many tokens, from the skinny kernel's blocks, so that a module needs no other copy of W.

Persistent clusters of CTAs take tiles of the output in turn. A CTA has two N tiles of it, with a warpgroup each,
which decodes its blocks in registers as wgmma's A operand. The tile's tokens are B. L2 could not deliver tall ones
to every CTA, so each of a cluster's two copies half of them to both.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from muse_kernels.hopper.barriers import (
    BARRIER_BYTES,
    PipelineState,
    advance,
    arrive_expect_tx,
    fence_proxy_async,
    full_barrier,
    init_pipeline,
    make_pipeline_state,
    wait_empty,
)
from muse_kernels.hopper.clusters import (
    cluster_arrive,
    cluster_wait,
    tma_load_multicast,
)
from muse_kernels.hopper.compile_time import compile_time, indices
from muse_kernels.hopper.copies import cp_async_bulk, swizzled_boxes, tensor_map, tma_load
from muse_kernels.hopper.launch import grid_dependency_sync, launch_kernel, sm_count
from muse_kernels.hopper.memory import (
    MOST_SHARED_BYTES,
    keep_shared,
    load_global,
    load_shared,
    reserve_shared,
    shared_base,
    store_global,
    store_shared,
)
from muse_kernels.hopper.numbers import pack_bf16
from muse_kernels.hopper.threads import (
    Registers,
    bar_arrive,
    bar_sync,
    elect_one,
    lane_index,
    no_unroll,
    opaque,
    shuffle,
    sync_warp,
    thread_index,
    warp_index,
    zero_registers,
)
from muse_kernels.hopper.wgmma import SWIZZLE_PERIOD
from muse_kernels.projections.blocks import BLOCK_K, BLOCK_N, Blocks
from muse_kernels.projections.mainloop import RingPlaces, overlapped_mainloop
from muse_kernels.projections.outputs import load_bias, load_factors
from muse_kernels.projections.skinny.plan import BLOCK_ROW_BYTES

GEMM_N_TILES = gl.constexpr(2)  # of a CTA
GEMM_CTA_N = gl.constexpr(GEMM_N_TILES * BLOCK_N)
BOX_TOKENS = gl.constexpr(32)  # of one copy; a tile's last may reach into the next tile
TILE_OVERHEAD_TOKENS = gl.constexpr(32)  # what a tile costs beyond its tokens
BAND_TILES = gl.constexpr(8)  # along the tokens, that follow one another and so read their weights from L2
MOST_GEMM_STAGES = gl.constexpr(8)
GEMM_BARRIERS_AT = gl.constexpr(MOST_SHARED_BYTES - 1024)  # after the stages
STAGED_ROW_BYTES = gl.constexpr(2 * GEMM_CTA_N + 16)  # of a token, padded so that a warp's stores meet in no bank
STORING_WARPS = gl.constexpr(3)  # beside the producer
STAGING_THREADS = gl.constexpr(32 * (4 * GEMM_N_TILES + STORING_WARPS))
STAGED_BARRIER, STORED_BARRIER = gl.constexpr(8), gl.constexpr(9)


class GemmTiling(NamedTuple):
    heights: tuple[int, ...]  # of a tile, each with its own code. Of several, the kernel picks one by the tokens.
    ctas: int = 2  # of a cluster: 1 or 2
    is_staged: bool = False  # spare warps store a tile from shared memory, while the next one is multiplied


class GemmPlan(NamedTuple):
    heights: gl.constexpr
    ctas: gl.constexpr
    block_bytes: gl.constexpr
    staged_bytes: gl.constexpr  # before the barriers


class GemmProblem(NamedTuple):
    weights: Blocks
    bias: torch.Tensor | None
    out: torch.Tensor
    m: int
    n: int
    k_blocks: int
    tile_m: int


@gluon.jit
def _x_bytes(tile_m: gl.tensor) -> gl.tensor:
    return ((tile_m + BOX_TOKENS - 1) & -BOX_TOKENS) * BLOCK_ROW_BYTES


@gluon.jit
def _gemm_stage_bytes(tile_m: gl.tensor, BLOCK_BYTES: gl.constexpr) -> gl.tensor:
    """A block of K: the tokens', then each N tile's. The swizzle needs the alignment."""
    return (_x_bytes(tile_m) + GEMM_N_TILES * BLOCK_BYTES + (SWIZZLE_PERIOD - 1)) & -SWIZZLE_PERIOD


@gluon.jit
def _gemm_pipeline(tile_m: gl.tensor, plan: GemmPlan) -> PipelineState:
    ring_bytes = GEMM_BARRIERS_AT - plan.staged_bytes
    stages = gl.minimum(ring_bytes // _gemm_stage_bytes(tile_m, plan.block_bytes), MOST_GEMM_STAGES)
    return make_pipeline_state(shared_base() + GEMM_BARRIERS_AT, stages)


@gluon.jit
def _tiles_along_n(n: gl.tensor, plan: GemmPlan) -> gl.tensor:
    return gl.cdiv(n, plan.ctas * GEMM_CTA_N)


@gluon.jit
def _tile_origin(tile: gl.tensor, problem: GemmProblem, plan: GemmPlan) -> tuple[gl.tensor, gl.tensor]:
    """The first token, and this CTA's first N tile."""
    band_size = BAND_TILES * _tiles_along_n(problem.n, plan)
    band_start, in_band = tile // band_size * BAND_TILES, tile % band_size
    band_height = gl.minimum(gl.cdiv(problem.m, problem.tile_m) - band_start, BAND_TILES)
    cta_along_n = in_band // band_height * plan.ctas + gl.program_id(0) % plan.ctas
    return (band_start + in_band % band_height) * problem.tile_m, cta_along_n * GEMM_N_TILES


@gluon.jit
def _own_tiles(problem: GemmProblem, plan: GemmPlan) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    tiles = gl.cdiv(problem.m, problem.tile_m) * _tiles_along_n(problem.n, plan)
    return gl.program_id(0) // plan.ctas, tiles, gl.num_programs(0) // plan.ctas


@gluon.jit
def _request_tile(
    tile: gl.tensor, pipe: PipelineState, x_map: gl.tensor, problem: GemmProblem, plan: GemmPlan
) -> PipelineState:
    """An even number of blocks. Past K the tokens are zero, and past either end the weights are the last again."""
    first_token, first_n_tile = _tile_origin(tile, problem, plan)
    n_tiles = [gl.minimum(first_n_tile + i, (problem.n - 1) // BLOCK_N) for i in indices(GEMM_N_TILES)]
    for block in range(problem.k_blocks + (problem.k_blocks & 1)):
        no_unroll()
        stage, full = (
            shared_base() + pipe.stage * _gemm_stage_bytes(problem.tile_m, plan.block_bytes),
            full_barrier(pipe),
        )
        wait_empty(pipe, SLEEPS=True)
        arrive_expect_tx(full, _x_bytes(problem.tile_m) + GEMM_N_TILES * plan.block_bytes, True)
        for i in gl.static_range(GEMM_N_TILES):
            number = n_tiles[i] * problem.k_blocks + gl.minimum(block, problem.k_blocks - 1)
            source = problem.weights.words + number.to(gl.int64) * (plan.block_bytes // 4)
            cp_async_bulk(
                stage + _x_bytes(problem.tile_m) + i * plan.block_bytes, source, plan.block_bytes, full, True, False
            )
        for token in range(gl.program_id(0) % plan.ctas * BOX_TOKENS, problem.tile_m, plan.ctas * BOX_TOKENS):
            no_unroll()
            target = stage + token * BLOCK_ROW_BYTES
            if plan.ctas > 1:
                tma_load_multicast(target, x_map, first_token + token, block * BLOCK_K, full, plan.ctas)
            else:
                tma_load(target, x_map, first_token + token, block * BLOCK_K, full)
        pipe = advance(pipe)
    return pipe


@gluon.jit
def _cluster_sync(plan: GemmPlan) -> None:
    if plan.ctas > 1:
        cluster_arrive()
        cluster_wait()


@gluon.jit
def _staged_word(token: gl.tensor, word: gl.tensor, plan: GemmPlan) -> gl.tensor:
    return shared_base() + (GEMM_BARRIERS_AT - plan.staged_bytes) + token * STAGED_ROW_BYTES + 4 * word


@gluon.jit
def _store_staged_tiles(problem: GemmProblem, plan: GemmPlan) -> None:
    """Each of these warps stores two whole rows of a tile at a time."""
    first, end, stride = _own_tiles(problem, plan)
    own_token, word = 2 * (warp_index() & 3) - 2 + (lane_index() >> 4), 4 * (lane_index() & 15)
    for tile in range(first, end, stride):
        first_token, first_n_tile = _tile_origin(tile, problem, plan)
        column = first_n_tile * BLOCK_N + 2 * word
        tokens = gl.where(column < problem.n, gl.minimum(problem.m - first_token, problem.tile_m), 0)
        target = problem.out + ((first_token + own_token).to(gl.int64) * problem.n + column)
        bar_arrive(STORED_BARRIER, STAGING_THREADS)
        bar_sync(STAGED_BARRIER, STAGING_THREADS)
        for token in range(own_token, tokens, 2 * STORING_WARPS):
            store_global(target, load_shared(_staged_word(token, word, plan), 4), True)
            target += 2 * STORING_WARPS * problem.n
        sync_warp()


@gluon.jit
def _produce_tiles(problem: GemmProblem, plan: GemmPlan) -> None:
    x_map = tensor_map("_packed_gemm_kernel")
    _cluster_sync(plan)
    if (warp_index() & 3 == 0) & elect_one():
        grid_dependency_sync()
        pipe = _gemm_pipeline(problem.tile_m, plan)
        first, end, stride = _own_tiles(problem, plan)
        for tile in range(first, end, stride):
            pipe = _request_tile(tile, pipe, x_map, problem, plan)
    sync_warp()
    if plan.staged_bytes > 0 and warp_index() & 3 > 0:
        _store_staged_tiles(problem, plan)
    _cluster_sync(plan)  # no CTA may leave while the other still signals its barriers


@gluon.jit
def _store_output(acc: Registers, tile: gl.tensor, problem: GemmProblem, plan: GemmPlan) -> None:
    """For each of its tokens a lane has two adjacent columns, and eight lanes fill a sector."""
    first_token, first_n_tile = _tile_origin(tile, problem, plan)
    token, column = first_token + (lane_index() & 3) * 2, first_n_tile * BLOCK_N + (thread_index() >> 2) * 2
    word = gl.minimum(column, problem.n - 2) >> 1
    own, factors = problem.out + (token.to(gl.int64) * problem.n + column), load_factors(problem.weights, word)
    if problem.bias is not None:
        bias = load_bias(problem.bias, word, 1)
    pitch = opaque(problem.n)  # or every offset would be kept in a register
    tokens_left = gl.where(column < problem.n, problem.m - token, 0)
    staged = _staged_word((lane_index() & 3) * 2, thread_index() >> 2, plan)
    if plan.staged_bytes > 0:
        bar_sync(STORED_BARRIER, STAGING_THREADS)
    for group in gl.static_range(len(acc) // 4):
        for odd in gl.static_range(2):
            pair = [acc[4 * group + 2 * half + odd] * factors[half] for half in indices(2)]
            if problem.bias is not None:
                pair = [pair[half] + bias[half] for half in indices(2)]
            words = (pack_bf16(pair[0], pair[1]),)
            if plan.staged_bytes > 0:
                store_shared(staged + (8 * group + odd) * STAGED_ROW_BYTES, words, True)
            else:
                store_global(own + (8 * group + odd) * pitch, words, 8 * group + odd < tokens_left)
    if plan.staged_bytes > 0:
        bar_arrive(STAGED_BARRIER, STAGING_THREADS)


@gluon.jit
def _consume_tiles_of(problem: GemmProblem, plan: GemmPlan, TILE_M: gl.constexpr) -> None:
    pipe, warp = _gemm_pipeline(TILE_M, plan), warp_index()
    first, end, stride = _own_tiles(problem, plan)
    block, stage_bytes = _x_bytes(TILE_M) + (warp >> 2) * plan.block_bytes, _gemm_stage_bytes(TILE_M, plan.block_bytes)
    places = RingPlaces(shared_base(), shared_base() + block, warp & 3, stage_bytes)
    for tile in range(first, end, stride):
        zeros = zero_registers(TILE_M // 2)
        acc, pipe = overlapped_mainloop(
            zeros, problem.k_blocks + (problem.k_blocks & 1), pipe, places, None, plan.block_bytes, plan.ctas
        )
        _store_output(acc, tile, problem, plan)


@gluon.jit
def _consume_tiles(problem: GemmProblem, plan: GemmPlan) -> None:
    _cluster_sync(plan)
    for i in gl.static_range(len(plan.heights)):
        if problem.tile_m == plan.heights[i]:
            _consume_tiles_of(problem, plan, plan.heights[i])
    _cluster_sync(plan)


@gluon.jit
def _tile_height(m: gl.tensor, n: gl.tensor, plan: GemmPlan) -> gl.tensor:
    """The one that wastes the least in the last wave."""
    best, least_cost = gl.to_tensor(plan.heights[0]), 2**31 - 1
    for i in gl.static_range(len(plan.heights)):
        waves = gl.cdiv(gl.cdiv(m, plan.heights[i]) * _tiles_along_n(n, plan), gl.num_programs(0) // plan.ctas)
        cost = waves * (plan.heights[i] + TILE_OVERHEAD_TOKENS)
        best, least_cost = gl.where(cost < least_cost, plan.heights[i], best), gl.minimum(cost, least_cost)
    return best


@gluon.jit(do_not_specialize=["m", "n", "k_blocks"])
def _packed_gemm_kernel(
    x: tma.tensor_descriptor,  # reached through `tensor_map`
    weights: Blocks,
    bias: gl.tensor,
    out: gl.tensor,
    used_rows: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    k_blocks: gl.tensor,
    plan: GemmPlan,
) -> None:
    gl.static_assert(gl.num_warps() == 4 * GEMM_N_TILES)
    shared = reserve_shared(GEMM_BARRIERS_AT + 2 * BARRIER_BYTES * MOST_GEMM_STAGES)
    init_pipeline(
        shared_base() + GEMM_BARRIERS_AT, MOST_GEMM_STAGES, 1, plan.ctas * gl.num_warps(), thread_index() == 0
    )
    fence_proxy_async()
    if used_rows is not None:
        grid_dependency_sync()
        m = shuffle(load_global(used_rows, True, (0,))[0], 0)  # a shuffle shows the assembler that all lanes agree
    problem = GemmProblem(weights, bias, out, m, n, k_blocks, _tile_height(m, n, plan))
    gl.warp_specialize([(_consume_tiles, (problem, plan)), (_produce_tiles, (problem, plan))], [4], [40])
    keep_shared(shared)


def packed_gemm(
    x: torch.Tensor,
    weights: Blocks,
    n: int,
    tiling: GemmTiling,
    bias: torch.Tensor | None = None,
    used_rows: torch.Tensor | None = None,
) -> torch.Tensor:
    """`used_rows` is an int32 that an earlier kernel counts. The output's rows from there on are left unwritten."""
    (m, _), (_, k_blocks, words) = x.shape, weights.words.shape
    staged_bytes = max(tiling.heights) * STAGED_ROW_BYTES.value if tiling.is_staged and n % 8 == 0 else 0
    plan = GemmPlan(heights=tiling.heights, ctas=tiling.ctas, block_bytes=4 * words, staged_bytes=staged_bytes)
    out = x.new_empty(m, n)
    arguments = swizzled_boxes(x, BOX_TOKENS.value), weights, bias, out, used_rows, m, n, k_blocks, compile_time(plan)
    options = {"num_warps": 4 * GEMM_N_TILES.value, "maxnreg": 168}
    launch_kernel(_packed_gemm_kernel, (sm_count(x.device) // tiling.ctas,), *arguments, cluster=tiling.ctas, **options)
    return out
