"""out = x @ W.T for prefill, from the skinny kernel's blocks, so that a server needs no other copy of W.

Persistent clusters of two CTAs take tiles of the output in turn. A CTA has two N tiles of it, with a warpgroup
each, which decodes its blocks in registers as wgmma's A operand. The tile's tokens are B. L2 could not deliver those
to every CTA, so each of the two copies half of them to both.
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
    wait_full,
)
from muse_kernels.hopper.clusters import (
    cluster_arrive,
    cluster_wait,
    release_in_cluster,
    tma_load_multicast,
)
from muse_kernels.hopper.copies import cp_async_bulk, swizzled_boxes, tensor_map
from muse_kernels.hopper.launch import grid_dependency_sync, launch_kernel, sm_count
from muse_kernels.hopper.memory import (
    MOST_SHARED_BYTES,
    keep_shared,
    load_global,
    reserve_shared,
    shared_base,
    store_global,
)
from muse_kernels.hopper.numbers import pack_bf16
from muse_kernels.hopper.threads import (
    Registers,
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
from muse_kernels.hopper.wgmma import SWIZZLE_PERIOD, wgmma_async, wgmma_wait
from muse_kernels.projections.blocks import BLOCK_K, BLOCK_N, Blocks, load_strip
from muse_kernels.projections.skinny.plan import BLOCK_ROW_BYTES

GEMM_CTAS, GEMM_N_TILES = gl.constexpr(2), gl.constexpr(2)  # of a cluster, and of a CTA
GEMM_TILE_N = gl.constexpr(GEMM_CTAS * GEMM_N_TILES * BLOCK_N)
BOX_TOKENS = gl.constexpr(32)  # of one copy; a tile's last may reach into the next tile
GEMM_TILE_MS = gl.constexpr((256, 224, 192, 176, 152, 128, 96))  # each has its own code
TILE_OVERHEAD_TOKENS = gl.constexpr(32)  # what a tile costs beyond its tokens
MOST_GEMM_STAGES = gl.constexpr(8)
GEMM_BARRIERS_AT = gl.constexpr(MOST_SHARED_BYTES - 1024)  # after the stages


class GemmProblem(NamedTuple):
    weights: Blocks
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
def _gemm_pipeline(tile_m: gl.tensor, BLOCK_BYTES: gl.constexpr) -> PipelineState:
    stages = gl.minimum(GEMM_BARRIERS_AT // _gemm_stage_bytes(tile_m, BLOCK_BYTES), MOST_GEMM_STAGES)
    return make_pipeline_state(shared_base() + GEMM_BARRIERS_AT, stages)


@gluon.jit
def _tile_origin(tile: gl.tensor, problem: GemmProblem) -> tuple[gl.tensor, gl.tensor]:
    """The first token, and this CTA's first N tile."""
    tiles_n = problem.n // GEMM_TILE_N
    return tile // tiles_n * problem.tile_m, (tile % tiles_n * GEMM_CTAS + gl.program_id(0) % GEMM_CTAS) * GEMM_N_TILES


@gluon.jit
def _own_tiles(problem: GemmProblem) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    tiles = gl.cdiv(problem.m, problem.tile_m) * (problem.n // GEMM_TILE_N)
    return gl.program_id(0) // GEMM_CTAS, tiles, gl.num_programs(0) // GEMM_CTAS


@gluon.jit
def _request_tile(
    tile: gl.tensor, pipe: PipelineState, x_map: gl.tensor, problem: GemmProblem, BLOCK_BYTES: gl.constexpr
) -> PipelineState:
    first_token, first_n_tile = _tile_origin(tile, problem)
    for block in range(problem.k_blocks):
        no_unroll()
        stage, full = shared_base() + pipe.stage * _gemm_stage_bytes(problem.tile_m, BLOCK_BYTES), full_barrier(pipe)
        wait_empty(pipe, SLEEPS=True)
        arrive_expect_tx(full, _x_bytes(problem.tile_m) + GEMM_N_TILES * BLOCK_BYTES, True)
        for n_tile in gl.static_range(GEMM_N_TILES):
            source = problem.weights.words + ((first_n_tile + n_tile) * problem.k_blocks + block) * (BLOCK_BYTES // 4)
            target = stage + _x_bytes(problem.tile_m) + n_tile * BLOCK_BYTES
            cp_async_bulk(target, source, BLOCK_BYTES, full, True, False)
        for token in range(gl.program_id(0) % GEMM_CTAS * BOX_TOKENS, problem.tile_m, GEMM_CTAS * BOX_TOKENS):
            no_unroll()
            target = stage + token * BLOCK_ROW_BYTES
            tma_load_multicast(target, x_map, first_token + token, block * BLOCK_K, full, GEMM_CTAS)
        pipe = advance(pipe)
    return pipe


@gluon.jit
def _cluster_sync() -> None:
    cluster_arrive()
    cluster_wait()


@gluon.jit
def _produce_tiles(problem: GemmProblem, BLOCK_BYTES: gl.constexpr) -> None:
    x_map = tensor_map("_packed_gemm_kernel")
    _cluster_sync()
    if (warp_index() & 3 == 0) & elect_one():
        grid_dependency_sync()
        pipe = _gemm_pipeline(problem.tile_m, BLOCK_BYTES)
        first, end, stride = _own_tiles(problem)
        for tile in range(first, end, stride):
            pipe = _request_tile(tile, pipe, x_map, problem, BLOCK_BYTES)
    sync_warp()
    _cluster_sync()  # no CTA may leave while the other still signals its barriers


@gluon.jit
def _store_output(acc: Registers, tile: gl.tensor, problem: GemmProblem) -> None:
    """For each of its tokens a lane has two adjacent columns, and eight lanes fill a sector."""
    first_token, first_n_tile = _tile_origin(tile, problem)
    token, column = first_token + (lane_index() & 3) * 2, first_n_tile * BLOCK_N + (thread_index() >> 2) * 2
    own, factor = problem.out + (token.to(gl.int64) * problem.n + column), problem.weights.factor
    pitch = opaque(problem.n)  # or every offset would be kept in a register
    tokens_left = problem.m - token
    for group in gl.static_range(len(acc) // 4):
        for odd in gl.static_range(2):
            word = pack_bf16(acc[4 * group + odd] * factor, acc[4 * group + 2 + odd] * factor)
            store_global(own + (8 * group + odd) * pitch, (word,), 8 * group + odd < tokens_left)


@gluon.jit
def _consume_tiles_of(problem: GemmProblem, BLOCK_BYTES: gl.constexpr, TILE_M: gl.constexpr) -> None:
    pipe, warp = _gemm_pipeline(TILE_M, BLOCK_BYTES), warp_index()
    first, end, stride = _own_tiles(problem)
    gl.assume(problem.k_blocks > 0)  # a way round the loop would make the assembler wait for every product
    for tile in range(first, end, stride):
        acc, oldest = zero_registers(TILE_M // 2), pipe
        for block in range(0, problem.k_blocks, 2):
            no_unroll()
            for half in gl.static_range(2):  # because an operand in flight must keep its registers
                stage = shared_base() + pipe.stage * _gemm_stage_bytes(TILE_M, BLOCK_BYTES)
                wait_full(pipe)
                a = load_strip(stage + _x_bytes(TILE_M) + (warp >> 2) * BLOCK_BYTES, warp & 3, BLOCK_BYTES)
                acc, pipe = wgmma_wait(wgmma_async(acc, a, stage), 1), advance(pipe)
                if block + half > 0:
                    oldest = release_in_cluster(oldest, GEMM_CTAS)
        acc = wgmma_wait(acc, 0)
        release_in_cluster(oldest, GEMM_CTAS)
        _store_output(acc, tile, problem)


@gluon.jit
def _consume_tiles(problem: GemmProblem, BLOCK_BYTES: gl.constexpr) -> None:
    _cluster_sync()
    for i in gl.static_range(len(GEMM_TILE_MS)):
        if problem.tile_m == GEMM_TILE_MS[i]:
            _consume_tiles_of(problem, BLOCK_BYTES, GEMM_TILE_MS[i])
    _cluster_sync()


@gluon.jit
def _tile_height(m: gl.tensor, n: gl.tensor) -> gl.tensor:
    """The one that wastes the least in the last wave."""
    best, least_cost = 0, 2**31 - 1
    for i in gl.static_range(len(GEMM_TILE_MS)):
        waves = gl.cdiv(gl.cdiv(m, GEMM_TILE_MS[i]) * (n // GEMM_TILE_N), gl.num_programs(0) // GEMM_CTAS)
        cost = waves * (GEMM_TILE_MS[i] + TILE_OVERHEAD_TOKENS)
        best, least_cost = gl.where(cost < least_cost, GEMM_TILE_MS[i], best), gl.minimum(cost, least_cost)
    return best


@gluon.jit(do_not_specialize=["m", "n", "k_blocks"])
def _packed_gemm_kernel(
    x: tma.tensor_descriptor,  # reached through `tensor_map`
    weights: Blocks,
    out: gl.tensor,
    used_rows: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    k_blocks: gl.tensor,
    BLOCK_BYTES: gl.constexpr,
) -> None:
    gl.static_assert(gl.num_warps() == 4 * GEMM_N_TILES)
    shared = reserve_shared(GEMM_BARRIERS_AT + 2 * BARRIER_BYTES * MOST_GEMM_STAGES)
    init_pipeline(
        shared_base() + GEMM_BARRIERS_AT, MOST_GEMM_STAGES, 1, GEMM_CTAS * gl.num_warps(), thread_index() == 0
    )
    fence_proxy_async()
    if used_rows is not None:
        grid_dependency_sync()
        m = shuffle(load_global(used_rows, True, (0,))[0], 0)  # a shuffle shows the assembler that all lanes agree
    problem = GemmProblem(weights, out, m, n, k_blocks, _tile_height(m, n))
    gl.warp_specialize([(_consume_tiles, (problem, BLOCK_BYTES)), (_produce_tiles, (problem, BLOCK_BYTES))], [4], [40])
    keep_shared(shared)


def packed_gemm(x: torch.Tensor, weights: Blocks, used_rows: torch.Tensor | None = None) -> torch.Tensor:
    """`used_rows` is an int32 that an earlier kernel counts. The output's rows from there on are left unwritten."""
    n_tiles, k_blocks, words = weights.words.shape
    m, n, clusters = len(x), n_tiles * BLOCK_N.value, sm_count(x.device) // GEMM_CTAS.value
    assert n % GEMM_TILE_N.value == 0 and k_blocks % 2 == 0
    boxes = swizzled_boxes(x, BOX_TOKENS.value)
    out = x.new_empty(m, n)
    arguments = boxes, weights, out, used_rows, m, n, k_blocks, 4 * words
    options = {"num_warps": 4 * GEMM_N_TILES.value, "maxnreg": 168}
    launch_kernel(_packed_gemm_kernel, (clusters,), *arguments, cluster=GEMM_CTAS.value, **options)
    return out
