"""One launch quantises both operands into aligned rows along K, as FP8 MMAs need them, and a second multiplies.

`codes` is E4M3 `[N + tokens, PADDED_K]` and `scales` FP32 `[N + tokens]`: the weight's columns, and then the tokens.
"""

import triton
import triton.language as tl

from muse_kernels.hopper.launch import grid_dependency_sync
from muse_kernels.pipelines.tiles import load_tile, store_tile, tile_range


@triton.jit
def _scale_for(largest: tl.tensor) -> tl.tensor:
    return tl.maximum(largest, 1e-12) * (1 / 448)


@triton.jit
def _quantise_columns(
    weight: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    program: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    STRIDES: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """SPLITS programs share a band. Each finds the scales for itself, and quantises only some steps."""
    column, largest = tile_range(program // SPLITS, COLUMNS), tl.zeros([DEPTH, COLUMNS], tl.float32)
    for step in range((K + DEPTH - 1) // DEPTH):
        k = tile_range(step, DEPTH)
        values = load_tile(weight, k, column, k < K, column < N, STRIDES[0], STRIDES[1])
        largest = tl.maximum(largest, values.to(tl.float32).abs())
    scale = _scale_for(tl.max(largest, 0))
    tl.store(scales + column, scale, column < N)
    HALF: tl.constexpr = DEPTH // 2  # the division needs more registers
    for step in range(program % SPLITS, (PADDED_K + HALF - 1) // HALF, SPLITS):
        k = tile_range(step, HALF)
        values = load_tile(weight, k, column, k < K, column < N, STRIDES[0], STRIDES[1])
        # Quotients of BF16 values often lie on a tie between two codes, so the division must be the exact one.
        store_tile(codes, column, k, column < N, tl.div_rn(values.to(tl.float32), scale[None, :]).T, PADDED_K)


@triton.jit
def _row_and_gamma(
    row: tl.tensor,
    gamma: tl.tensor,
    k: tl.tensor,
    K: tl.constexpr,
    STRIDE: tl.constexpr,
    GAMMA_STRIDE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    values = tl.load(row + k.to(tl.int64) * STRIDE, k < K, 0.0)
    return values.to(tl.float32), tl.load(gamma + k * GAMMA_STRIDE, k < K, 0.0).to(tl.float32)


@triton.jit
def _quantise_row(
    row: tl.tensor,
    gamma: tl.tensor,
    codes: tl.tensor,
    scale_place: tl.tensor,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    STRIDE: tl.constexpr,
    GAMMA_STRIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    squares, largest = tl.zeros([DEPTH], tl.float32), tl.zeros([DEPTH], tl.float32)
    for step in range((K + DEPTH - 1) // DEPTH):
        values, gains = _row_and_gamma(row, gamma, tile_range(step, DEPTH), K, STRIDE, GAMMA_STRIDE)
        squares += values * values
        largest = tl.maximum(largest, (values * gains).abs())
    factor = tl.rsqrt(tl.sum(squares) / K + 1e-6)
    scale = _scale_for(tl.max(largest) * factor)
    tl.store(scale_place, scale)
    for step in range((PADDED_K + DEPTH - 1) // DEPTH):
        k = tile_range(step, DEPTH)
        values, gains = _row_and_gamma(row, gamma, k, K, STRIDE, GAMMA_STRIDE)
        tl.store(codes + k, (values * gains * (factor / scale)).to(tl.float8e4nv), k < PADDED_K)


@triton.jit
def fp8_quantising_kernel(
    x: tl.tensor,
    gamma: tl.tensor,
    weight: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    X_STRIDES: tl.constexpr,
    GAMMA_STRIDE: tl.constexpr,
    WEIGHT_STRIDES: tl.constexpr,
    COLUMNS: tl.constexpr,
    COLUMN_DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
    ROW_DEPTH: tl.constexpr,
) -> None:
    COLUMN_PROGRAMS: tl.constexpr = (N + COLUMNS - 1) // COLUMNS * SPLITS
    grid_dependency_sync()
    if tl.program_id(0) < COLUMN_PROGRAMS:  # these take the longest, so they start first
        _quantise_columns(
            weight, codes, scales, tl.program_id(0), N, K, PADDED_K, WEIGHT_STRIDES, COLUMNS, COLUMN_DEPTH, SPLITS
        )
    else:
        token = (tl.program_id(0) - COLUMN_PROGRAMS).to(tl.int64)
        row, row_codes = x + token * X_STRIDES[0], codes + (N + token) * PADDED_K
        _quantise_row(row, gamma, row_codes, scales + N + token, K, PADDED_K, X_STRIDES[1], GAMMA_STRIDE, ROW_DEPTH)


@triton.jit
def fp8_gemm_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    PADDED_K: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    token, column = tile_range(tl.program_id(0), TOKENS), tile_range(tl.program_id(1), COLUMNS)
    known_row, known_column = N + tl.minimum(token, tokens - 1).to(tl.int64), tl.minimum(column, N - 1).to(tl.int64)
    columns = codes + known_column[:, None] * PADDED_K + tl.arange(0, DEPTH)[None, :]
    rows = codes + known_row[None, :] * PADDED_K + tl.arange(0, DEPTH)[:, None]
    total = tl.zeros([COLUMNS, TOKENS], tl.float32)
    grid_dependency_sync()
    for step in range(PADDED_K // DEPTH):
        # Hopper's FP8 MMA adds with fewer bits than FP32 has, so each step's sum is added outside it.
        total = tl.dot(
            tl.load(columns + step * DEPTH), tl.load(rows + step * DEPTH), total, max_num_imprecise_acc=DEPTH
        )
    scaled = total.T * tl.load(scales + known_row)[:, None] * tl.load(scales + known_column)[None, :]
    biased = scaled + tl.load(bias + known_column * BIAS_STRIDE).to(tl.float32)[None, :]
    store_tile(out, token, column, token < tokens, biased, N)
