"""The codes are exact in BF16, so they go into the MMA as they are, and each group's sum is scaled in FP32.

With few tokens one kernel decodes as it streams, and its warps share the steps along K. With many, a first kernel
decodes once, into rows that are aligned for asynchronous copies. Wide, aligned layers take `int4_product` instead.
"""

import triton
import triton.language as tl

from muse_kernels.hopper.launch import grid_dependency_sync
from muse_kernels.pipelines.int4 import int4_values
from muse_kernels.pipelines.tiles import load_tile, silu, store_tile, tile_range


@triton.jit
def _store_activated(
    out: tl.tensor,
    total: tl.tensor,
    bias: tl.tensor,
    token: tl.tensor,
    channel: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
) -> None:
    total += tl.load(bias + channel * BIAS_STRIDE, channel < N, 0.0).to(tl.float32)[None, :]
    store_tile(out, token, channel, token < tokens, silu(total), N)


@triton.jit
def int4_streaming_kernel(
    x: tl.tensor,
    packed: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    X_STRIDES: tl.constexpr,
    PACKED_STRIDES: tl.constexpr,
    SCALE_STRIDES: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    SLICES: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """With `partials`, a program takes only some of the steps."""
    token, channel = tile_range(tl.program_id(0), TOKENS), tile_range(tl.program_id(1), CHANNELS)
    x_rows = x + token.to(tl.int64)[None, :, None] * X_STRIDES[0]
    packed_rows = packed + channel.to(tl.int64)[None, :, None] * PACKED_STRIDES[0]
    scale_rows = scales + channel.to(tl.int64)[None, None, :] * SCALE_STRIDES[0]
    totals = tl.zeros([SLICES, TOKENS, CHANNELS], tl.float32)
    grid_dependency_sync()
    for own_step in range(STEPS):
        step = own_step if partials is None else tl.program_id(2) * STEPS + own_step
        start = tile_range(step, SLICES)[:, None, None] * DEPTH
        k = start + tl.arange(0, DEPTH)[None, None, :]
        byte = tile_range(step, SLICES)[:, None, None] * (DEPTH // 2) + tl.arange(0, DEPTH // 2)[None, None, :]
        values = tl.load(x_rows + k.to(tl.int64) * X_STRIDES[1], (token < tokens)[None, :, None] & (k < K), 0.0)
        has_byte = (channel < N)[None, :, None] & (byte < (K + 1) // 2)
        codes = int4_values(tl.load(packed_rows + byte.to(tl.int64) * PACKED_STRIDES[1], has_byte, 0))
        scale = tl.load(scale_rows + start // GROUP * SCALE_STRIDES[1], (channel < N)[None, None, :] & (start < K), 0.0)
        totals += scale * tl.dot(values, codes.to(tl.bfloat16).permute(0, 2, 1))
    if partials is None:
        _store_activated(out, tl.sum(totals, 0), bias, token, channel, tokens, N, BIAS_STRIDE)
    else:
        store_tile(partials, tl.program_id(2) * tokens + token, channel, token < tokens, tl.sum(totals, 0), N)


@triton.jit
def int4_widening_kernel(
    x: tl.tensor,
    packed: tl.tensor,
    wide: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    X_STRIDES: tl.constexpr,
    PACKED_STRIDES: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`wide` is BF16 `[N + tokens, PADDED_K]`: the codes, and then x."""
    BANDS: tl.constexpr = (N + ROWS - 1) // ROWS
    band, k = tl.program_id(0), tile_range(tl.program_id(1), DEPTH)
    grid_dependency_sync()
    if band < BANDS:
        row, byte = tile_range(band, ROWS), tile_range(tl.program_id(1), DEPTH // 2)
        codes = load_tile(packed, row, byte, row < N, byte < (K + 1) // 2, PACKED_STRIDES[0], PACKED_STRIDES[1])
        store_tile(wide, row, k, row < N, int4_values(codes), PADDED_K)
    else:
        token = tile_range(band - BANDS, ROWS)
        values = load_tile(x, token, k, token < tokens, k < K, X_STRIDES[0], X_STRIDES[1])
        store_tile(wide, N + token, k, token < tokens, values, PADDED_K)


@triton.jit
def int4_gemm_kernel(
    wide: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    PADDED_K: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE_STRIDES: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The channels are the MMA's rows, so that a thread needs only a few of a group's scales."""
    token, channel = tile_range(tl.program_id(0), TOKENS), tile_range(tl.program_id(1), CHANNELS)
    known_channel = tl.minimum(channel, N - 1).to(tl.int64)
    codes = wide + known_channel[:, None] * PADDED_K + tl.arange(0, DEPTH)[None, :]
    values = wide + (N + tl.minimum(token, tokens - 1).to(tl.int64))[None, :] * PADDED_K + tl.arange(0, DEPTH)[:, None]
    total = tl.zeros([CHANNELS, TOKENS], tl.float32)
    grid_dependency_sync()
    for step in tl.range(PADDED_K // DEPTH, num_stages=STAGES):  # which loads the scales ahead too
        scale = tl.load(scales + known_channel * SCALE_STRIDES[0] + step * DEPTH // GROUP * SCALE_STRIDES[1])
        total += scale[:, None] * tl.dot(tl.load(codes + step * DEPTH), tl.load(values + step * DEPTH))
    _store_activated(out, total.T, bias, token, channel, tokens, N, BIAS_STRIDE)
