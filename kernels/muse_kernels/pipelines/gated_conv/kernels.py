"""One launch. A program convolves and gates its steps a chunk of channels at a time, as the projection's operand."""

import triton
import triton.language as tl

from muse_kernels.hopper.launch import grid_dependency_sync
from muse_kernels.pipelines.tiles import load_tile, silu, store_tile, tile_range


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
def gated_conv_kernel(
    x: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    gate: tl.tensor,
    projection: tl.tensor,
    residual: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    steps: tl.tensor,
    x_stride: tl.tensor,
    gate_stride: tl.tensor,
    residual_stride: tl.tensor,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TAPS: tl.constexpr,
    X_STRIDES: tl.constexpr,
    TAP_STRIDES: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    GATE_STRIDES: tl.constexpr,
    PROJECTION_STRIDES: tl.constexpr,
    RESIDUAL_STRIDES: tl.constexpr,
    STEPS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The requests' strides grow with `steps`, so they are no constants."""
    request, tile = (tl.program_id(0) // tl.cdiv(steps, STEPS)).to(tl.int64), tl.program_id(0) % tl.cdiv(steps, STEPS)
    step, column = tile_range(tile, STEPS), tile_range(tl.program_id(1), COLUMNS)
    x, gate, residual = x + request * x_stride, gate + request * gate_stride, residual + request * residual_stride
    total, has_column = tl.zeros([STEPS, COLUMNS], tl.float32), column < OUTPUTS
    grid_dependency_sync()
    length = tl.minimum(tl.load(lengths + request), steps)
    for chunk in range(tl.where(tile * STEPS < length, (WIDTH + DEPTH - 1) // DEPTH, 0)):
        channel = tile_range(chunk, DEPTH)
        mixed = _convolved(x, taps, bias, step, channel, length, WIDTH, TAPS, X_STRIDES, TAP_STRIDES, BIAS_STRIDE)
        gates = load_tile(gate, step, channel, step < length, channel < WIDTH, GATE_STRIDES[0], GATE_STRIDES[1])
        weights = load_tile(
            projection, channel, column, channel < WIDTH, has_column, PROJECTION_STRIDES[0], PROJECTION_STRIDES[1]
        )
        total = tl.dot((silu(mixed) * gates.to(tl.float32)).to(tl.bfloat16), weights, total)
    total += load_tile(residual, step, column, step < length, has_column, RESIDUAL_STRIDES[0], RESIDUAL_STRIDES[1])
    store_tile(out, request * steps + step, column, step < steps, tl.where((step < length)[:, None], total, 0), OUTPUTS)
