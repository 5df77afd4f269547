"""out = x @ W.T for many tokens, from the skinny kernel's blocks, so that a module needs no other copy of W.

Persistent CTAs take tiles of the output in turn. A tile has two N tiles, with a warpgroup each, which decodes its
blocks in registers as wgmma's A operand. The tile's tokens are B.
"""

import torch
import triton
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
    wait_empty,
)
from muse_kernels.hopper.compile_time import compile_time, indices
from muse_kernels.hopper.copies import cp_async_bulk, swizzled_boxes, tensor_map, tma_load
from muse_kernels.hopper.launch import grid_dependency_sync, launch_kernel, sm_count
from muse_kernels.hopper.memory import keep_shared, load_global, reserve_shared, shared_base, store_global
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
from muse_kernels.projections.blocks import BLOCK_K, BLOCK_N, Blocks
from muse_kernels.projections.gemm.partials import post_partials, slot_words, with_partials
from muse_kernels.projections.gemm.plan import (
    BOX_TOKENS,
    GEMM_BARRIERS_AT,
    GEMM_CTA_N,
    GEMM_N_TILES,
    GEMM_WARPS,
    MOST_GEMM_STAGES,
    ROUND_BLOCKS,
    GemmPlan,
    GemmProblem,
    GemmTiling,
    SplitTiles,
    gemm_pipeline,
    gemm_stage_bytes,
    gemm_x_bytes,
)
from muse_kernels.projections.gemm.schedule import GemmPiece, all_rounds, gemm_piece, gemm_share, tile_count
from muse_kernels.projections.mainloop import RingPlaces, interleaved_mainloop
from muse_kernels.projections.outputs import load_bias, load_factors
from muse_kernels.projections.skinny.plan import BLOCK_ROW_BYTES

TILE_OVERHEAD_TOKENS = gl.constexpr(32)  # what a tile costs beyond its tokens
MOST_UNROLLED_BOXES = gl.constexpr(12)


@gluon.jit
def _first_read_token(piece: GemmPiece, problem: GemmProblem) -> gl.tensor:
    """The last tile along the tokens moves back to end where x does, since TMA is slow to fill in zeros past it."""
    return gl.minimum(piece.first_token, gl.maximum(problem.m - problem.tile_m, 0))


@gluon.jit
def _request_piece(
    piece: GemmPiece, pipe: PipelineState, x_map: gl.tensor, problem: GemmProblem, plan: GemmPlan
) -> PipelineState:
    """Past K the tokens are zero, and past either end of the matrix the weights are the last again."""
    n_tiles = [gl.minimum(piece.first_n_tile + i, (problem.n - 1) // BLOCK_N) for i in indices(GEMM_N_TILES)]
    x_bytes = gemm_x_bytes(problem.tile_m, plan)
    # The compiler unrolls a loop whose end it knows, and with many boxes it then spills registers.
    box_end = opaque(problem.tile_m) if plan.heights[0] // plan.box_tokens > MOST_UNROLLED_BOXES else problem.tile_m
    for block in range(ROUND_BLOCKS * piece.first_round, ROUND_BLOCKS * piece.end_round):
        no_unroll()
        stage, full = shared_base() + pipe.stage * gemm_stage_bytes(problem.tile_m, plan), full_barrier(pipe)
        wait_empty(pipe, SLEEPS=True)
        arrive_expect_tx(full, x_bytes + GEMM_N_TILES * plan.block_bytes, True)
        for i in gl.static_range(GEMM_N_TILES):
            number = n_tiles[i] * problem.k_blocks + gl.minimum(block, problem.k_blocks - 1)
            source = problem.weights.words + number.to(gl.int64) * (plan.block_bytes // 4)
            cp_async_bulk(stage + x_bytes + i * plan.block_bytes, source, plan.block_bytes, full, True, False)
        for token in range(0, box_end, plan.box_tokens):
            no_unroll()
            tma_load(
                stage + token * BLOCK_ROW_BYTES, x_map, _first_read_token(piece, problem) + token, block * BLOCK_K, full
            )
        pipe = advance(pipe)
    return pipe


@gluon.jit
def _produce_pieces(problem: GemmProblem, plan: GemmPlan) -> None:
    x_map = tensor_map("_packed_gemm_kernel")
    if (warp_index() & 3 == 0) & elect_one():
        pipe, share = gemm_pipeline(problem.tile_m, plan), gemm_share(problem)
        grid_dependency_sync()
        for turn in range(share.whole_tiles + share.parts):
            pipe = _request_piece(gemm_piece(turn, share, problem), pipe, x_map, problem, plan)
    sync_warp()


@gluon.jit
def _store_piece(acc: Registers, piece: GemmPiece, problem: GemmProblem) -> None:
    """For each of its tokens a lane has two adjacent columns, and eight lanes fill a sector."""
    token = _first_read_token(piece, problem) + (lane_index() & 3) * 2
    column = piece.first_n_tile * BLOCK_N + (thread_index() >> 2) * 2
    word = gl.minimum(column, problem.n - 2) >> 1
    target, factors = problem.out + (token.to(gl.int64) * problem.n + column), load_factors(problem.weights, word)
    if problem.bias is not None:
        bias = load_bias(problem.bias, word, 1)
    pitch = opaque(problem.n)  # or every offset would be kept in a register
    own_tokens = gl.where(column < problem.n, problem.m - piece.first_token, 0).to(gl.uint32)
    for group in gl.static_range(len(acc) // 4):
        for odd in gl.static_range(2):
            pair = [acc[4 * group + 2 * half + odd] * factors[half] for half in indices(2)]
            if problem.bias is not None:
                pair = [pair[half] + bias[half] for half in indices(2)]
            words = (pack_bf16(pair[0], pair[1]),)
            # Unsigned, so that a token of the tile before, which a tile that moved back has too, is not its own.
            is_own = (token - piece.first_token + (8 * group + odd)).to(gl.uint32) < own_tokens
            store_global(target + (8 * group + odd) * pitch, words, is_own)


@gluon.jit
def _finish_piece(acc: Registers, piece: GemmPiece, problem: GemmProblem) -> None:
    if problem.split.partials is None:
        _store_piece(acc, piece, problem)
    elif piece.first_round > 0:
        post_partials(acc, piece.part, problem.split)
    else:
        if piece.end_round < all_rounds(problem):
            acc = with_partials(acc, piece.part, problem.split)
        _store_piece(acc, piece, problem)


@gluon.jit
def _consume_pieces_of(problem: GemmProblem, plan: GemmPlan, TILE_M: gl.constexpr) -> None:
    pipe, warp, share = gemm_pipeline(TILE_M, plan), warp_index(), gemm_share(problem)
    block = shared_base() + gemm_x_bytes(TILE_M, plan) + (warp >> 2) * plan.block_bytes
    places = RingPlaces(shared_base(), block, warp & 3, gemm_stage_bytes(TILE_M, plan))
    for turn in range(share.whole_tiles + share.parts):
        piece = gemm_piece(turn, share, problem)
        steps = ROUND_BLOCKS * (piece.end_round - piece.first_round)
        acc, pipe = interleaved_mainloop(zero_registers(TILE_M // 2), steps, pipe, places, plan.block_bytes)
        _finish_piece(acc, piece, problem)


@gluon.jit
def _consume_pieces(problem: GemmProblem, plan: GemmPlan) -> None:
    for i in gl.static_range(len(plan.heights)):
        if problem.tile_m == plan.heights[i]:
            _consume_pieces_of(problem, plan, plan.heights[i])


@gluon.jit
def _tile_height(m: gl.tensor, n: gl.tensor, plan: GemmPlan) -> gl.tensor:
    """Chooses the height that wastes the least in the last wave."""
    best, least_cost = gl.to_tensor(plan.heights[0]), 2**31 - 1
    for i in gl.static_range(len(plan.heights)):
        waves = gl.cdiv(tile_count(m, n, plan.heights[i]), gl.num_programs(0))
        cost = waves * (plan.heights[i] + TILE_OVERHEAD_TOKENS)
        best, least_cost = gl.where(cost < least_cost, plan.heights[i], best), gl.minimum(cost, least_cost)
    return best


@gluon.jit(do_not_specialize=["m", "n", "k_blocks", "split_tiles", "leading_parts", "part_rounds", "slots"])
def _packed_gemm_kernel(
    x: tma.tensor_descriptor,  # reached through `tensor_map`
    weights: Blocks,
    bias: gl.tensor,
    out: gl.tensor,
    used_rows: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    k_blocks: gl.tensor,
    split_tiles: gl.tensor,
    leading_parts: gl.tensor,
    part_rounds: gl.tensor,
    slots: gl.tensor,
    partials: gl.tensor,
    plan: GemmPlan,
) -> None:
    gl.static_assert(gl.num_warps() == GEMM_WARPS)
    shared = reserve_shared(GEMM_BARRIERS_AT + 2 * BARRIER_BYTES * MOST_GEMM_STAGES)
    init_pipeline(shared_base() + GEMM_BARRIERS_AT, MOST_GEMM_STAGES, 1, GEMM_WARPS, thread_index() == 0)
    fence_proxy_async()
    if used_rows is not None:
        grid_dependency_sync()
        m = shuffle(load_global(used_rows, True, (0,))[0], 0)  # a shuffle shows the assembler that all lanes agree
    split = SplitTiles(split_tiles, leading_parts, part_rounds, slots, partials)
    problem = GemmProblem(weights, bias, out, m, n, k_blocks, _tile_height(m, n, plan), split)
    gl.warp_specialize([(_consume_pieces, (problem, plan)), (_produce_pieces, (problem, plan))], [4], [40])
    keep_shared(shared)


def split_tiles_of(x: torch.Tensor, n: int, tiling: GemmTiling) -> SplitTiles:
    if len(tiling.heights) > 1:
        return SplitTiles(tiles=0, leading_parts=0, part_rounds=0, slots=0, partials=None)
    (m, k), (height,), ctas = x.shape, tiling.heights, sm_count(x.device)
    count = triton.cdiv(m, height) * triton.cdiv(n, GEMM_CTA_N.value) % ctas if tiling.leading_parts else 0
    tail_rounds = triton.cdiv(k, ROUND_BLOCKS.value * BLOCK_K.value) - tiling.leading_parts * tiling.part_rounds
    assert tail_rounds + tiling.part_rounds > 0, "every part has a round"
    assert count * tiling.leading_parts + (tail_rounds > 0) <= ctas, "every leading part has a CTA, and so do the tails"
    slots = count * (tiling.leading_parts - 1 + (tail_rounds > 0))
    partials = x.new_empty(max(slots * slot_words(height), 1), dtype=torch.int32)
    return SplitTiles(count, tiling.leading_parts, tiling.part_rounds, slots, partials)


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
    box_tokens = BOX_TOKENS if tiling.heights[0] % BOX_TOKENS == 0 else BOX_TOKENS // 2
    out, plan = x.new_empty(m, n), GemmPlan(heights=tiling.heights, box_tokens=box_tokens, block_bytes=4 * words)
    tensors = swizzled_boxes(x, box_tokens), weights, bias, out, used_rows
    arguments = *tensors, m, n, k_blocks, *split_tiles_of(x, n, tiling), compile_time(plan)
    launch_kernel(_packed_gemm_kernel, (sm_count(x.device),), *arguments, num_warps=GEMM_WARPS.value, maxnreg=168)
    return out
