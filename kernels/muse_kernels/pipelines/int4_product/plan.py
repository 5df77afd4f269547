"""What the producer and the consumers agree on: the tiles of a CTA, and what a stage of shared memory holds."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import PipelineState, make_pipeline_state
from muse_kernels.hopper.memory import load_global, shared_base
from muse_kernels.hopper.threads import shuffle
from muse_kernels.pipelines.tiles import tile_in_bands

MMA_ROWS = gl.constexpr(128)  # of the weights in a tile, which two warpgroups share
PRODUCERS = gl.constexpr(128)  # threads
RUN_DEPTH = gl.constexpr(32)  # the channels whose codes fill a vector of 16 bytes
BLOCK_DEPTH = gl.constexpr(64)  # of one block of x, whose rows are wgmma's 128 bytes
UNIT_DEPTH = gl.constexpr(128)  # that a warpgroup decodes and multiplies before it waits
BAND_TILES = gl.constexpr(8)  # of rows, that the CTAs work on together
TABLE_WORDS = gl.constexpr(4)  # for a tile of an expert's rows: the expert, its first row, its end, and all the tiles


class ProductPlan(NamedTuple):
    k: gl.constexpr
    group: gl.constexpr
    span: gl.constexpr  # the channels of a unit that are sure to share a scale
    strides: gl.constexpr  # of the packed matrices' experts and rows
    scale_strides: gl.constexpr
    x_stride: gl.constexpr
    bias_stride: gl.constexpr
    top_k: gl.constexpr
    columns: gl.constexpr  # of the output in a tile
    height: gl.constexpr  # the rows of x in a tile
    box_rows: gl.constexpr  # of x, in one copy by TMA
    depth: gl.constexpr  # of a stage
    stages: gl.constexpr
    codes_at: gl.constexpr  # in a stage, after x
    scales_at: gl.constexpr
    stage_bytes: gl.constexpr
    producer_registers: gl.constexpr
    is_exact: gl.constexpr  # a scale is not rounded to BF16 before it multiplies a code
    is_boxed: gl.constexpr  # x comes by TMA


class Operands(NamedTuple):
    x: gl.tensor  # or its tensor map
    packed: gl.tensor
    scales: gl.tensor
    up: gl.tensor  # with it, `packed` is a gate and the output is their SwiGLU
    up_scales: gl.tensor
    bias: gl.tensor  # with it, the output is SiLU of the sum
    order: gl.tensor  # with it, a row of x is an edge's token
    table: gl.tensor  # with it, each expert has its own rows
    out: gl.tensor  # BF16 `[rows, n]`, or FP32 `[splits, rows, n]`
    rows: gl.tensor
    n: gl.tensor
    splits: gl.tensor


class Tile(NamedTuple):
    expert: gl.tensor
    first_row: gl.tensor
    rows: gl.tensor
    first_column: gl.tensor
    split: gl.tensor
    first_step: gl.tensor
    end_step: gl.tensor


@gluon.jit
def product_pipeline(plan: ProductPlan) -> PipelineState:
    return make_pipeline_state(shared_base() + plan.stages * plan.stage_bytes, plan.stages)


@gluon.jit
def stage_of(pipe: PipelineState, plan: ProductPlan) -> gl.tensor:
    return shared_base() + pipe.stage * plan.stage_bytes


@gluon.jit
def code_place(row: gl.tensor, run: gl.tensor, plan: ProductPlan) -> gl.tensor:
    """The codes of one run of a row, swizzled so that a warp finds its eight rows in different banks."""
    RUNS: gl.constexpr = plan.depth // RUN_DEPTH
    gl.static_assert(RUNS == 4 or RUNS == 8, "a row's codes take half of the banks, or all of them")
    return plan.codes_at + 16 * (row * RUNS + (run ^ ((row * RUNS >> 3) & (RUNS - 1))))


@gluon.jit
def _table_entry(table: gl.tensor, row_tile: gl.tensor) -> gl.tuple:
    """The shuffles show the assembler that all lanes agree."""
    return [shuffle(word, 0) for word in load_global(table + TABLE_WORDS * row_tile, True, (0, 0, 0, 0))]


@gluon.jit
def count_tiles(operands: Operands, plan: ProductPlan) -> tuple[gl.tensor, gl.tensor]:
    """The number of tiles along the rows, and that of all the tiles."""
    row_tiles = gl.cdiv(operands.rows, plan.height) if operands.table is None else _table_entry(operands.table, 0)[3]
    return row_tiles, row_tiles * gl.cdiv(operands.n, plan.columns) * operands.splits


@gluon.jit
def tile_at(index: gl.tensor, row_tiles: gl.tensor, operands: Operands, plan: ProductPlan) -> Tile:
    STEPS: gl.constexpr = (plan.k + plan.depth - 1) // plan.depth
    splits, column_tiles = operands.splits, gl.cdiv(operands.n, plan.columns)
    row_tile, column_tile = tile_in_bands(index // splits, row_tiles, column_tiles, BAND_TILES)
    if operands.table is None:
        expert, first, end = gl.to_tensor(0), row_tile * plan.height, operands.rows
    else:
        expert, first, end, _ = _table_entry(operands.table, row_tile)
    split = index % splits
    first_step, end_step = split * STEPS // splits, (split + 1) * STEPS // splits
    rows = gl.minimum(end - first, plan.height)
    return Tile(expert, first, rows, column_tile * plan.columns, split, first_step, end_step)
