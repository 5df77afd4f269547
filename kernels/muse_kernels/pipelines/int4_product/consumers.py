"""Two warpgroups decode their rows of the weights in registers, as wgmma's A operand, and x is B.

Each waits for all its products before it decodes again, so that one decodes while the other multiplies.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import PipelineState, fence_proxy_async, release, wait_full
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_global_half, load_shared, store_global
from muse_kernels.hopper.numbers import fast_sigmoid, pack_bf16, prmt, unpack_bf16
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    as_word,
    asm_pure,
    asm_volatile,
    lane_index,
    no_unroll,
    pinned,
    thread_index,
    zero_registers,
)
from muse_kernels.hopper.wgmma import wgmma_async, wgmma_wait
from muse_kernels.pipelines.int4_product.plan import (
    RUN_DEPTH,
    UNIT_DEPTH,
    Operands,
    ProductPlan,
    Tile,
    code_place,
    count_tiles,
    product_pipeline,
    stage_of,
    tile_at,
)

CODE_PAIR = gl.constexpr("""{
.reg .b32 biased, bias;
mov.b32 bias, 0x43084308;
mul.lo.u32 biased, $1, 0x1001;
lop3.b32 biased, biased, 0x000F000F, bias, 0x6A;
sub.bf16x2 $0, biased, bias;
}""")
TIMES_TWO_PARTS = gl.constexpr("{ .reg .b32 rest; mul.bf16x2 rest, $1, $3; fma.rn.bf16x2 $0, $1, $2, rest; }")


@gluon.jit
def _scale_parts(word: gl.tensor) -> Registers:
    """An FP32 scale as the sum of two BF16 values, each in both halves of a word."""
    high = pack_bf16(as_float(word), as_float(word))
    rest = as_float(word) - as_float(high << 16)
    return high, pack_bf16(rest, rest)


@gluon.jit
def _weight_pair(word: gl.tensor, scale: Registers, plan: ProductPlan) -> gl.tensor:
    """Lane 4g + t takes byte t of the word, and gives its scaled nibbles as the low and the high BF16 value of a word.

    With its sign bit flipped and as the mantissa of 128, a code reads 136 more than it is.
    """
    byte = prmt(word, 0, 0x4440 + (lane_index() & 3))
    codes = asm_pure(CODE_PAIR, ",r", (byte,))
    if plan.is_exact:
        return asm_pure(TIMES_TWO_PARTS, ",r,r,r", (codes, scale[0], scale[1]))
    else:
        return asm_pure("mul.bf16x2 $0, $1, $2;", ",r,r", (codes, scale[0]))


@gluon.jit
def _mma_row(HALF: gl.constexpr) -> gl.tensor:
    """One of this lane's two rows of the weights."""
    return (thread_index() >> 5) * 16 + (lane_index() >> 2) + 8 * HALF


@gluon.jit
def _unit_scales(stage: gl.tensor, UNIT: gl.constexpr, plan: ProductPlan) -> Registers:
    """For each of this lane's two rows, the parts of each span's scale."""
    SPANS: gl.constexpr = UNIT_DEPTH // plan.span
    ROW_BYTES: gl.constexpr = 4 * plan.depth // plan.span
    place = stage + plan.scales_at + 4 * UNIT * SPANS
    rows = [load_shared(place + _mma_row(half) * ROW_BYTES, SPANS) for half in indices(2)]
    return [[_scale_parts(word) for word in words] for words in rows]


@gluon.jit
def _run_codes(stage: gl.tensor, RUN: gl.constexpr, plan: ProductPlan) -> Registers:
    """The four words of this run in each of this lane's two rows."""
    return [load_shared(stage + code_place(_mma_row(half), RUN, plan), 4) for half in indices(2)]


@gluon.jit
def _decoded_run(codes: Registers, scales: Registers, RUN: gl.constexpr, plan: ProductPlan) -> Registers:
    """wgmma's A operand for this run of the unit."""
    SPAN: gl.constexpr = RUN * RUN_DEPTH // plan.span
    return [_weight_pair(codes[i % 2][i // 2], scales[i % 2][SPAN], plan) for i in indices(8)]


@gluon.jit
def _multiply_unit(acc: Registers, stage: gl.tensor, UNIT: gl.constexpr, plan: ProductPlan) -> Registers:
    scales = _unit_scales(stage, UNIT, plan)
    codes = [_run_codes(stage, 4 * UNIT + run, plan) for run in indices(4)]
    for block in gl.static_range(2):
        runs = [_decoded_run(codes[2 * block + i], scales, 2 * block + i, plan) for i in indices(2)]
        acc = wgmma_async(acc, runs[0] + runs[1], stage + (2 * UNIT + block) * plan.height * 128)
    return wgmma_wait(acc, 0)


@gluon.jit
def _fast_silu(x: gl.tensor) -> gl.tensor:
    return x * fast_sigmoid(x)


@gluon.jit
def _store_pair(
    place: gl.tensor, first: gl.tensor, second: gl.tensor, bias: Registers, guard: gl.tensor, operands: Operands
) -> None:
    """Stores the sums of this lane's two rows of the weights, for one row of x."""
    if place.dtype.element_ty == gl.float32:
        store_global(place, (as_word(first), as_word(second)), guard)
    elif operands.up is not None:
        gate, up = unpack_bf16((pack_bf16(first, second),))
        value = _fast_silu(gate) * up
        asm_volatile("@$3 st.global.u16 [$1], $2;", ",l,r,b", (place, pack_bf16(value, value), guard))
    elif operands.bias is not None:
        store_global(place, (pack_bf16(_fast_silu(first + bias[0]), _fast_silu(second + bias[1])),), guard)
    else:
        store_global(place, (pack_bf16(first, second),), guard)


@gluon.jit
def _column(tile: Tile, operands: Operands) -> gl.tensor:
    """This lane's first column of the output."""
    return tile.first_column + (thread_index() >> 2) * (2 if operands.up is None else 1)


@gluon.jit
def _load_bias(tile: Tile, operands: Operands, plan: ProductPlan) -> Registers:
    if operands.bias is None:
        return zero_registers(2)
    else:
        first = operands.bias + gl.minimum(_column(tile, operands), operands.n - 2) * plan.bias_stride
        return [as_float(load_global_half(first + i * plan.bias_stride, True) << 16) for i in indices(2)]


@gluon.jit
def _store_tile(acc: Registers, bias: Registers, tile: Tile, operands: Operands) -> None:
    """The sums of rows past the tile's end are garbage, and are left out."""
    row, column = (lane_index() & 3) * 2, _column(tile, operands)
    place = operands.out + (tile.split * operands.rows + tile.first_row + row).to(gl.int64) * operands.n + column
    rows_left = gl.where(column < operands.n, tile.rows - row, 0)
    pitch = pinned(operands.n).to(gl.int64)  # or every row's offset would be kept in a register from tile to tile
    for block in gl.static_range(len(acc) // 4):
        for i in gl.static_range(2):
            first, second = acc[4 * block + i], acc[4 * block + i + 2]
            _store_pair(place + i * pitch, first, second, bias, 8 * block + i < rows_left, operands)
        place += 8 * pitch


@gluon.jit
def _multiply_tile(tile: Tile, pipe: PipelineState, operands: Operands, plan: ProductPlan) -> PipelineState:
    acc, bias = zero_registers(plan.height // 2), _load_bias(tile, operands, plan)
    gl.assume(tile.first_step < tile.end_step)  # a way round the loop would make the assembler wait for every product
    for _ in range(tile.first_step, tile.end_step):
        no_unroll()
        wait_full(pipe)
        if not plan.is_boxed:
            fence_proxy_async()  # x came by ordinary copies, and wgmma reads it
        for unit in gl.static_range(plan.depth // UNIT_DEPTH):
            acc = _multiply_unit(acc, stage_of(pipe, plan), unit, plan)
        pipe = release(pipe)
    _store_tile(acc, bias, tile, operands)
    return pipe


@gluon.jit
def consume_int4_tiles(operands: Operands, plan: ProductPlan) -> None:
    pipe = product_pipeline(plan)
    row_tiles, tiles = count_tiles(operands, plan)
    for index in range(gl.program_id(0), tiles, gl.num_programs(0)):
        pipe = _multiply_tile(tile_at(index, row_tiles, operands, plan), pipe, operands, plan)
