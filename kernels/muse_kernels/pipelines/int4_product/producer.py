"""One warpgroup copies each stage's codes, scales and rows of x to shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import PipelineState, advance, arrive_expect_tx, full_barrier, wait_empty
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.copies import (
    cp_async_4,
    cp_async_16,
    cp_async_16_zfill,
    cp_async_commit,
    cp_async_mbarrier_arrive,
    cp_async_wait,
    tma_load,
)
from muse_kernels.hopper.memory import load_global
from muse_kernels.hopper.threads import (
    Registers,
    elect_one,
    no_unroll,
    sync_warp,
    thread_index,
    warp_index,
)
from muse_kernels.hopper.wgmma import swizzle_128b
from muse_kernels.pipelines.int4_product.plan import (
    BLOCK_DEPTH,
    PRODUCERS,
    RUN_DEPTH,
    Operands,
    ProductPlan,
    Tile,
    code_place,
    count_tiles,
    product_pipeline,
    stage_of,
    tile_at,
)


@gluon.jit
def _producer_index() -> gl.tensor:
    return thread_index() & (PRODUCERS - 1)


@gluon.jit
def _weight_rows(
    matrices: gl.tensor, ups: gl.tensor, tile: Tile, n: gl.tensor, STRIDES: gl.constexpr, LANES: gl.constexpr
) -> Registers:
    """The starts of the rows that this thread copies from, when `LANES` threads share a row.

    A consumer has the MMA's rows g and g + 8 of its warp. Those are two adjacent columns of the output, or the gate and
    the up row of one. The last row stands in for those past it.
    """
    starts: Registers = ()
    for i in gl.static_range(LANES):
        row = (_producer_index() + i * PRODUCERS) // LANES
        pair, is_second = (row >> 4) * 8 + (row & 7), (row >> 3) & 1
        if ups is None:
            matrix, column = matrices, 2 * pair + is_second
        else:
            matrix, column = gl.where(is_second != 0, ups, matrices), pair
        column = gl.minimum(tile.first_column + column, n - 1)
        starts += (matrix + tile.expert.to(gl.int64) * STRIDES[0] + column.to(gl.int64) * STRIDES[1],)
    return starts


@gluon.jit
def _request_codes(stage: gl.tensor, rows: Registers, step: gl.tensor, plan: ProductPlan) -> None:
    """Past K it copies the last run again, where x is zero."""
    RUNS: gl.constexpr = len(rows)
    run = _producer_index() % RUNS
    byte = 16 * gl.minimum(step * RUNS + run, plan.k // RUN_DEPTH - 1)
    for i in gl.static_range(RUNS):
        target = stage + code_place((_producer_index() + i * PRODUCERS) // RUNS, run, plan)
        cp_async_16(target, rows[i] + byte, True)


@gluon.jit
def _request_scales(stage: gl.tensor, rows: Registers, step: gl.tensor, plan: ProductPlan) -> None:
    SPANS: gl.constexpr = len(rows)
    group = gl.minimum((step * SPANS + _producer_index() % SPANS) * plan.span, plan.k - 1) // plan.group
    for i in gl.static_range(SPANS):
        target = stage + plan.scales_at + 4 * (_producer_index() + i * PRODUCERS)
        cp_async_4(target, rows[i] + group.to(gl.int64) * plan.scale_strides[2], True)


@gluon.jit
def _x_rows(tile: Tile, operands: Operands, plan: ProductPlan) -> Registers:
    """The rows of x that this thread copies from, or -1. Eight threads share a row."""
    places = [(_producer_index() >> 3) + 16 * i for i in indices(plan.height // 16)]
    if operands.order is None:
        return [gl.where(place < tile.rows, tile.first_row + place, -1) for place in places]
    else:
        order = operands.order + tile.first_row
        edges = [load_global(order + place, place < tile.rows, (-plan.top_k,))[0] for place in places]
        return [edge // plan.top_k for edge in edges]


@gluon.jit
def _gather_x(stage: gl.tensor, x: gl.tensor, rows: Registers, step: gl.tensor, plan: ProductPlan) -> None:
    target = stage + swizzle_128b(_producer_index() >> 3, _producer_index())
    k = step * plan.depth + (_producer_index() & 7) * 8
    for i in gl.static_range(len(rows)):
        source, has_row = x + k + rows[i].to(gl.int64) * plan.x_stride, rows[i] >= 0
        for block in gl.static_range(plan.depth // BLOCK_DEPTH):
            place = target + (block * plan.height + 16 * i) * 128
            if plan.k % plan.depth == 0:
                cp_async_16(place, source + block * BLOCK_DEPTH, has_row)
            else:
                cp_async_16_zfill(place, source + block * BLOCK_DEPTH, has_row & (k + block * BLOCK_DEPTH < plan.k))


@gluon.jit
def _request_boxes(
    stage: gl.tensor, full: gl.tensor, x_map: gl.tensor, first_row: gl.tensor, step: gl.tensor, plan: ProductPlan
) -> None:
    if (warp_index() & 3 == 0) & elect_one():
        arrive_expect_tx(full, plan.codes_at, True)
        for block in gl.static_range(plan.depth // BLOCK_DEPTH):
            k = step * plan.depth + block * BLOCK_DEPTH
            for row in gl.static_range(0, plan.height, plan.box_rows):
                tma_load(stage + (block * plan.height + row) * 128, x_map, first_row + row, k, full)
    sync_warp()


@gluon.jit
def _request_tile(tile: Tile, pipe: PipelineState, operands: Operands, plan: ProductPlan) -> PipelineState:
    RUNS: gl.constexpr = plan.depth // RUN_DEPTH
    SPANS: gl.constexpr = plan.depth // plan.span
    code_rows = _weight_rows(operands.packed, operands.up, tile, operands.n, plan.strides, RUNS)
    scale_rows = _weight_rows(operands.scales, operands.up_scales, tile, operands.n, plan.scale_strides, SPANS)
    if not plan.is_boxed:
        x_rows = _x_rows(tile, operands, plan)
    for step in range(tile.first_step, tile.end_step):
        no_unroll()
        stage = stage_of(pipe, plan)
        wait_empty(pipe, SLEEPS=True)
        _request_codes(stage, code_rows, step, plan)
        _request_scales(stage, scale_rows, step, plan)
        if plan.is_boxed:
            _request_boxes(stage, full_barrier(pipe), operands.x, tile.first_row, step, plan)
        else:
            _gather_x(stage, operands.x, x_rows, step, plan)
        cp_async_mbarrier_arrive(full_barrier(pipe))
        pipe = advance(pipe)
    return pipe


@gluon.jit
def produce_int4_tiles(operands: Operands, plan: ProductPlan) -> None:
    pipe = product_pipeline(plan)
    row_tiles, tiles = count_tiles(operands, plan)
    for index in range(gl.program_id(0), tiles, gl.num_programs(0)):
        pipe = _request_tile(tile_at(index, row_tiles, operands, plan), pipe, operands, plan)
    cp_async_commit()
    cp_async_wait(0)
