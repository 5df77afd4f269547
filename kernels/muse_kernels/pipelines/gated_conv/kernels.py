"""One launch convolves and gates into aligned rows, and a second projects them. Both skip the steps past a length.

A wide layer has only the first, and leaves its projection to cuBLAS.

A request's strides grow with the number of steps, so they are no constants.
"""

import triton
import triton.language as tl

from muse_kernels.hopper.launch import grid_dependency_sync
from muse_kernels.pipelines.tiles import aligned_width, copy_rows, load_tile, silu, store_tile, tile_range


@triton.jit
def _convolved(
    x: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    step: tl.tensor,
    channel: tl.tensor,
    length: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    X_STRIDES: tl.constexpr,
    TAP_STRIDES: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
) -> tl.tensor:
    has_channel = channel < WIDTH
    mixed = tl.zeros([step.shape[0], channel.shape[0]], tl.float32)
    mixed += tl.load(bias + channel * BIAS_STRIDE, has_channel, 0.0).to(tl.float32)[None, :]
    for tap in tl.static_range(TAPS):
        source = step + (tap - (TAPS - 1))
        values = load_tile(x, source, channel, (source >= 0) & (step < length), has_channel, X_STRIDES[0], X_STRIDES[1])
        factors = tl.load(taps + channel * TAP_STRIDES[0] + tap * TAP_STRIDES[1], has_channel, 0.0)
        mixed += values.to(tl.float32) * factors.to(tl.float32)[None, :]
    return mixed


@triton.jit
def _request_tile(
    tile: tl.tensor, lengths: tl.tensor, steps: tl.tensor, STEPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The request, the first of the tile's steps in it, and its length."""
    request = (tile // tl.cdiv(steps, STEPS)).to(tl.int64)
    return request, tile % tl.cdiv(steps, STEPS) * STEPS, tl.minimum(tl.load(lengths + request), steps)


@triton.jit
def gating_kernel(
    x: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    gate: tl.tensor,
    lengths: tl.tensor,
    gated: tl.tensor,
    projection: tl.tensor,
    aligned_projection: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    steps: tl.tensor,
    residual_stride: tl.tensor,
    x_stride: tl.tensor,
    gate_stride: tl.tensor,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TAPS: tl.constexpr,
    X_STRIDES: tl.constexpr,
    TAP_STRIDES: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    GATE_STRIDES: tl.constexpr,
    PROJECTION_STRIDES: tl.constexpr,
    RESIDUAL_STRIDES: tl.constexpr,
    COPIERS: tl.constexpr,
    SEEDERS: tl.constexpr,
    STEPS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The first `COPIERS` programs copy the projection to aligned rows.

    For a product that adds to `out` and knows no lengths, each tile of steps has `SEEDERS` more programs, which start
    `out` as the residual. It and `gated` are then zero past a length.
    """
    BANDS: tl.constexpr = (WIDTH + CHANNELS - 1) // CHANNELS
    program = tl.program_id(0) - COPIERS
    grid_dependency_sync()
    if COPIERS > 0 and program < 0:
        copy_rows(projection, aligned_projection, tl.program_id(0), WIDTH, OUTPUTS, PROJECTION_STRIDES)
    else:
        request, first, length = _request_tile(program // (BANDS + SEEDERS), lengths, steps, STEPS)
        band, step = program % (BANDS + SEEDERS), tile_range(first // STEPS, STEPS)
        row, has_step, end = request * steps + step, step < length, steps if SEEDERS > 0 else length
        if SEEDERS > 0 and band >= BANDS:
            column, added_rows = tile_range(band - BANDS, CHANNELS), residual + request * residual_stride
            added = load_tile(
                added_rows, step, column, has_step, column < OUTPUTS, RESIDUAL_STRIDES[0], RESIDUAL_STRIDES[1]
            )
            store_tile(out, row, column, step < end, added, OUTPUTS)
        elif first < end:
            channel, rows, gate_rows = tile_range(band, CHANNELS), x + request * x_stride, gate + request * gate_stride
            mixed = _convolved(
                rows, taps, bias, step, channel, length, WIDTH, TAPS, X_STRIDES, TAP_STRIDES, BIAS_STRIDE
            )
            gates = load_tile(gate_rows, step, channel, has_step, channel < WIDTH, GATE_STRIDES[0], GATE_STRIDES[1])
            store_tile(gated, row, channel, step < end, silu(mixed) * gates.to(tl.float32), aligned_width(WIDTH))


@triton.jit
def projecting_kernel(
    gated: tl.tensor,
    projection: tl.tensor,
    residual: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    steps: tl.tensor,
    residual_stride: tl.tensor,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PROJECTION_STRIDE: tl.constexpr,
    RESIDUAL_STRIDES: tl.constexpr,
    STEPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Both operands have aligned rows, which end in zeros."""
    PITCH: tl.constexpr = aligned_width(WIDTH)
    grid_dependency_sync()
    request, first, length = _request_tile(tl.program_id(0), lengths, steps, STEPS)
    step, column = first + tl.arange(0, STEPS), tile_range(tl.program_id(1), COLUMNS)
    row, has_step, total = request * steps + step, step < length, tl.zeros([STEPS, COLUMNS], tl.float32)
    residual += request * residual_stride
    added = load_tile(residual, step, column, has_step, column < OUTPUTS, RESIDUAL_STRIDES[0], RESIDUAL_STRIDES[1])
    for chunk in range(tl.where(first < length, (WIDTH + DEPTH - 1) // DEPTH, 0)):
        k = tile_range(chunk, DEPTH)
        weights = load_tile(projection, k, column, k < WIDTH, column < aligned_width(OUTPUTS), PROJECTION_STRIDE, 1)
        total = tl.dot(load_tile(gated, row, k, has_step, k < PITCH, PITCH, 1), weights, total)
    store_tile(out, row, column, step < steps, tl.where(has_step[:, None], total + added, 0), OUTPUTS)
