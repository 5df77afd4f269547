"""out = x @ W.T for about 256 tokens, from the plain BF16 rows, in one wave of CTAs.

Here the tensor cores are the limit, and decoding would hold them up. So TMA copies both operands to shared memory,
and wgmma reads them there. It beats cuBLAS by tiles that fill the GPU without splitting K.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from muse_kernels.hopper.barriers import (
    PipelineState,
    advance,
    arrive_expect_tx,
    full_barrier,
    init_pipeline,
    make_pipeline_state,
    release,
    wait_empty,
    wait_full,
)
from muse_kernels.hopper.compile_time import compile_time, indices, padded
from muse_kernels.hopper.copies import swizzled_boxes, tensor_map, tma_load
from muse_kernels.hopper.launch import grid_dependency_sync, launch_kernel
from muse_kernels.hopper.memory import (
    MOST_SHARED_BYTES,
    keep_shared,
    load_shared,
    reserve_shared,
    shared_base,
    store_global,
    store_shared,
)
from muse_kernels.hopper.numbers import pack_bf16
from muse_kernels.hopper.shared_layout import SharedLayout
from muse_kernels.hopper.threads import (
    Registers,
    bar_arrive,
    bar_sync,
    elect_one,
    lane_index,
    no_unroll,
    opaque,
    sync_warp,
    warp_index,
    zero_registers,
)
from muse_kernels.hopper.wgmma import wgmma_shared_async, wgmma_wait
from muse_kernels.projections.blocks import BLOCK_K
from muse_kernels.projections.outputs import load_bias
from muse_kernels.projections.skinny.plan import BLOCK_ROW_BYTES, MAINLOOP_BARRIER, START_BARRIER

TILED_TOKENS = gl.constexpr(256)  # The grid always covers this many.
MOST_TILED_STAGES = 12
TILED_BARRIER_BYTES = 16 * MOST_TILED_STAGES


class OutputTile(NamedTuple):
    tokens: int  # 64 for each consumer warpgroup
    rows: int  # of W. It is a power of two or the sum of two, because Triton's TMA boxes are powers of two.


class TiledPlan(NamedTuple):
    n: gl.constexpr
    k_blocks: gl.constexpr
    tokens: gl.constexpr
    rows: gl.constexpr
    box_rows: gl.constexpr  # in the first of the two boxes
    stages: gl.constexpr
    stage_bytes: gl.constexpr  # a block of K of the tile's tokens, and then of its rows
    barriers: gl.constexpr  # their offset in shared memory, which starts with the stages
    shared_bytes: gl.constexpr


@gluon.jit
def _tile_corner(plan: TiledPlan) -> tuple[gl.tensor, gl.tensor]:
    """Returns the CTA's first token and first row. CTAs that read the same rows are neighbours."""
    M_TILES: gl.constexpr = TILED_TOKENS // plan.tokens
    return gl.program_id(0) % M_TILES * plan.tokens, gl.program_id(0) // M_TILES * plan.rows


@gluon.jit
def _request_boxes(pipe: PipelineState, maps: Registers, plan: TiledPlan) -> None:
    token, row = _tile_corner(plan)
    for block in range(opaque(plan.k_blocks)):
        no_unroll()
        stage = shared_base() + pipe.stage * plan.stage_bytes
        full = full_barrier(pipe)
        column = block * BLOCK_K
        wait_empty(pipe)
        arrive_expect_tx(full, plan.stage_bytes, True)
        for box in gl.static_range(len(maps) - 1):
            target = stage + (plan.tokens + box * plan.box_rows) * BLOCK_ROW_BYTES
            tma_load(target, maps[1 + box], row + box * plan.box_rows, column, full)
        tma_load(stage, maps[0], token, column, full)
        pipe = advance(pipe)


@gluon.jit
def _tiled_mainloop(pipe: PipelineState, warp: gl.tensor, plan: TiledPlan) -> Registers:
    acc = zero_registers(plan.rows // 2)
    oldest = pipe
    blocks = opaque(plan.k_blocks)
    gl.assume(blocks > 0)  # a way round the loop would make the assembler wait for every product
    for block in range(blocks):
        no_unroll()
        stage = shared_base() + pipe.stage * plan.stage_bytes
        wait_full(pipe)
        x = stage + (warp >> 2) * (64 * BLOCK_ROW_BYTES)
        weights = stage + plan.tokens * BLOCK_ROW_BYTES
        acc = wgmma_shared_async(acc, x, weights, "bf16")
        acc = wgmma_wait(acc, 1)
        pipe = advance(pipe)
        if block > 0:
            oldest = release(oldest)
    return wgmma_wait(acc, 0)


@gluon.jit
def _store_warp_rows(
    acc: Registers, warp: gl.tensor, out: gl.tensor, bias: gl.tensor, tokens: gl.tensor, plan: TiledPlan
) -> None:
    """Stores the warp's sums by way of the idle ring, so that a lane stores 16 bytes at once.

    An odd pitch keeps the rows on different banks.
    """
    VECTORS: gl.constexpr = plan.rows // 8
    PITCH: gl.constexpr = 16 * (VECTORS | 1)
    first_token, first_row = _tile_corner(plan)
    staged = shared_base() + warp * (16 * PITCH)
    lane_address = staged + (lane_index() >> 2) * PITCH + (lane_index() & 3) * 4
    for j in gl.static_range(VECTORS):
        sums = [acc[4 * j + i] for i in indices(4)]
        if bias is not None:
            terms = load_bias(bias, first_row // 2 + 4 * j + (lane_index() & 3), 1)
            sums = [sums[i] + terms[i % 2] for i in indices(4)]
        for half in gl.static_range(2):
            store_shared(
                lane_address + half * 8 * PITCH + 16 * j, (pack_bf16(sums[2 * half], sums[2 * half + 1]),), True
            )
    sync_warp()
    for first in gl.static_range(0, 16 * VECTORS, 32):
        index = (first + lane_index()).to(gl.uint32)
        row = (index // VECTORS).to(gl.int32)
        vector = (index % VECTORS).to(gl.int32)
        token = first_token + 16 * warp + row
        words = load_shared(staged + row * PITCH + 16 * vector, 4)
        store_global(out + (token * plan.n + first_row + 8 * vector), words, (row < 16) & (token < tokens))


@gluon.jit(do_not_specialize=["tokens"])
def _tiled_kernel(
    x: tma.tensor_descriptor,  # these three are reached through `tensor_map`
    first_rows: tma.tensor_descriptor,
    other_rows: tma.tensor_descriptor,
    out: gl.tensor,
    bias: gl.tensor,
    tokens: gl.tensor,
    plan: TiledPlan,
) -> None:
    PRODUCER: gl.constexpr = plan.tokens // 16  # the warp after those that multiply
    shared = reserve_shared(plan.shared_bytes)
    warp = warp_index()
    pipe = make_pipeline_state(shared_base() + plan.barriers, plan.stages)
    if warp == PRODUCER:
        maps = [tensor_map("_tiled_kernel", index) for index in indices(2 + (plan.box_rows < plan.rows))]
        if elect_one():
            init_pipeline(pipe.barriers, plan.stages, 1, PRODUCER, True)
        bar_arrive(START_BARRIER, 32 * (PRODUCER + 1))
        if elect_one():
            grid_dependency_sync()
            _request_boxes(pipe, maps, plan)
    elif warp < PRODUCER:
        bar_sync(START_BARRIER, 32 * (PRODUCER + 1))
        acc = _tiled_mainloop(pipe, warp, plan)
        bar_sync(MAINLOOP_BARRIER, 32 * PRODUCER)
        _store_warp_rows(acc, warp, out, bias, tokens, plan)
    keep_shared(shared)


def tiled_linear(x: torch.Tensor, rows: torch.Tensor, tile: OutputTile, bias: torch.Tensor | None) -> torch.Tensor:
    n, k = rows.shape
    box_rows = padded(tile.rows + 1) // 2
    stage_bytes = (tile.tokens + tile.rows) * BLOCK_ROW_BYTES.value
    stages = min(MOST_TILED_STAGES, (MOST_SHARED_BYTES - TILED_BARRIER_BYTES) // stage_bytes)
    smem = SharedLayout(stages=stages * stage_bytes, barriers=TILED_BARRIER_BYTES)
    plan = TiledPlan(
        n=n,
        k_blocks=k // BLOCK_K.value,
        **tile._asdict(),
        box_rows=box_rows,
        stages=stages,
        stage_bytes=stage_bytes,
        barriers=smem["barriers"],
        shared_bytes=smem.size,
    )
    boxes = [
        swizzled_boxes(matrix, height)
        for matrix, height in ((x, tile.tokens), (rows, box_rows), (rows, tile.rows - box_rows or box_rows))
    ]
    out = x.new_empty(len(x), n)
    grid = (TILED_TOKENS.value // tile.tokens * n // tile.rows,)
    warps = padded(tile.tokens // 16 + 1)
    launch_kernel(_tiled_kernel, grid, *boxes, out, bias, len(x), compile_time(plan), num_warps=warps)
    return out
