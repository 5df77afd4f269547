"""Three launches: the tokens' codes and the columns' maxima, the columns' codes, and the product.

`token_codes` and `column_codes` are E4M3 in aligned rows along K, as FP8 MMAs need them. The rows end in zeros.
For few tokens and a large weight, `fp8_streaming_kernel` quantises as it multiplies, and the third launch adds splits.
"""

import triton
import triton.language as tl

from muse_kernels.hopper.compile_time import padded
from muse_kernels.hopper.launch import grid_dependency_sync
from muse_kernels.pipelines.tiles import load_tile, settled, store_tile, tile_range


@triton.jit
def _scale_for(largest: tl.tensor) -> tl.tensor:
    return tl.maximum(largest, 1e-12) * (1 / 448)


@triton.jit
def _find_maxima(
    weight: tl.tensor,
    maxima: tl.tensor,
    program: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    STRIDES: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`maxima` is FP32 `[PARTS, N]`."""
    BANDS: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    part, column = program // BANDS, tile_range(program % BANDS, COLUMNS)
    largest = tl.zeros([DEPTH, COLUMNS], tl.float32)
    for step in range(part, (K + DEPTH - 1) // DEPTH, PARTS):
        k = tile_range(step, DEPTH)
        values = load_tile(weight, k, column, k < K, column < N, STRIDES[0], STRIDES[1])
        largest = tl.maximum(largest, values.to(tl.float32).abs())
    tl.store(maxima + part * N + column, tl.max(largest, 0), column < N)


@triton.jit
def _column_scales(maxima: tl.tensor, column: tl.tensor, N: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    part = tl.arange(0, padded(PARTS))
    return _scale_for(tl.max(load_tile(maxima, part, column, part < PARTS, column < N, N, 1), 0))


@triton.jit
def _divided(values: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Quotients of BF16 values often lie on a tie between two codes, so a division must be the exact one.

    One step on the residual makes it so, at a quarter of the cost of dividing every value.
    """
    reciprocal, values = tl.div_rn(1.0, divisor), values.to(tl.float32)
    quotient = values * reciprocal
    return tl.fma(tl.fma(quotient, -divisor, values), reciprocal, quotient)


@triton.jit
def _load_vector(vector: tl.tensor, k: tl.tensor, K: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    return tl.load(vector + k.to(tl.int64) * STRIDE, k < K, 0.0).to(tl.float32)


@triton.jit
def _normed(
    row: tl.tensor, gamma: tl.tensor, k: tl.tensor, rms: tl.tensor, K: tl.constexpr, STRIDES: tl.constexpr
) -> tl.tensor:
    return _divided(_load_vector(row, k, K, STRIDES[0]), rms) * _load_vector(gamma, k, K, STRIDES[1])


@triton.jit
def _quantise_row(
    row: tl.tensor,
    gamma: tl.tensor,
    codes: tl.tensor,
    scale_place: tl.tensor,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    STRIDES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The norm cancels in the codes, but its roundings decide their ties. So every step is rounded as PyTorch's is."""
    squares, largest = tl.zeros([], tl.float64), 0.0
    for step in range((K + DEPTH - 1) // DEPTH):
        values = _load_vector(row, tile_range(step, DEPTH), K, STRIDES[0])
        squares += tl.sum((values * values).to(tl.float64))
    rms = tl.sqrt_rn((squares * (1 / K)).to(tl.float32) + 1e-6)
    for step in range((K + DEPTH - 1) // DEPTH):
        largest = tl.maximum(largest, tl.max(_normed(row, gamma, tile_range(step, DEPTH), rms, K, STRIDES).abs()))
    scale = _scale_for(largest)
    for step in range((PADDED_K + DEPTH - 1) // DEPTH):
        k = tile_range(step, DEPTH)
        quantized = _divided(_normed(row, gamma, k, rms, K, STRIDES), scale).to(tl.float8e4nv).to(tl.int8, bitcast=True)
        # Masking matters even for zeros: ptxas 12.8 garbles E4M3 bytes that it knows to be alike.
        quantized = tl.where(k < K, quantized, 0).to(tl.int8).to(tl.float8e4nv, bitcast=True)
        tl.store(codes + k, quantized.to(codes.dtype.element_ty), k < PADDED_K)
    tl.store(scale_place, scale)  # last, so that a row of one step is loaded only once


@triton.jit
def fp8_scaling_kernel(
    x: tl.tensor,
    gamma: tl.tensor,
    weight: tl.tensor,
    token_codes: tl.tensor,
    token_scales: tl.tensor,
    maxima: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    X_STRIDE: tl.constexpr,
    ROW_STRIDES: tl.constexpr,  # along K, of x and of gamma
    WEIGHT_STRIDES: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ROW_DEPTH: tl.constexpr,
) -> None:
    """The first programs take a token each."""
    token = tl.program_id(0).to(tl.int64)
    grid_dependency_sync()
    if token < tokens:
        row, codes = x + token * X_STRIDE, token_codes + token * PADDED_K
        _quantise_row(row, gamma, codes, token_scales + token, K, PADDED_K, ROW_STRIDES, ROW_DEPTH)
    else:
        _find_maxima(weight, maxima, tl.program_id(0) - tokens, N, K, WEIGHT_STRIDES, PARTS, COLUMNS, DEPTH)


@triton.jit
def fp8_quantising_kernel(
    weight: tl.tensor,
    maxima: tl.tensor,
    column_codes: tl.tensor,
    column_scales: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    WEIGHT_STRIDES: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    column, k = tile_range(tl.program_id(0), COLUMNS), tile_range(tl.program_id(1), DEPTH)
    grid_dependency_sync()
    values = load_tile(weight, k, column, k < K, column < N, WEIGHT_STRIDES[0], WEIGHT_STRIDES[1])
    scale = _column_scales(maxima, column, N, PARTS)
    tl.store(column_scales + column, scale, (column < N) & (tl.program_id(1) == 0))
    store_tile(column_codes, column, k, column < N, _divided(values, scale).to(tl.float8e4nv).T, PADDED_K)


@triton.jit
def fp8_gemm_kernel(
    token_codes: tl.tensor,
    token_scales: tl.tensor,
    column_codes: tl.tensor,
    column_scales: tl.tensor,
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
    known_row, known_column = tl.minimum(token, tokens - 1).to(tl.int64), tl.minimum(column, N - 1).to(tl.int64)
    columns = column_codes + known_column[:, None] * PADDED_K + tl.arange(0, DEPTH)[None, :]
    rows = token_codes + known_row[None, :] * PADDED_K + tl.arange(0, DEPTH)[:, None]
    total = tl.zeros([COLUMNS, TOKENS], tl.float32)
    grid_dependency_sync()
    for step in range(PADDED_K // DEPTH):
        # Hopper's FP8 MMA adds with fewer bits than FP32 has, so each step's sum is added outside it.
        total = tl.dot(
            tl.load(columns + step * DEPTH), tl.load(rows + step * DEPTH), total, max_num_imprecise_acc=DEPTH
        )
    scaled = total.T * tl.load(token_scales + known_row)[:, None] * tl.load(column_scales + known_column)[None, :]
    biased = scaled + tl.load(bias + known_column * BIAS_STRIDE).to(tl.float32)[None, :]
    store_tile(out, token, column, token < tokens, biased, N)


@triton.jit
def fp8_streaming_kernel(
    token_codes: tl.tensor,
    token_scales: tl.tensor,
    weight: tl.tensor,
    maxima: tl.tensor,
    partials: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    WEIGHT_STRIDES: tl.constexpr,
    PARTS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Quantises the weight in the registers of the MMA's rows. Both operands' codes are in FP16, which holds them all.

    It starts from the weight's last rows, which the first launch has left in L2.
    """
    STEPS: tl.constexpr = PADDED_K // DEPTH
    token, column = tile_range(tl.program_id(0), TOKENS), tile_range(tl.program_id(1), COLUMNS)
    total = tl.zeros([COLUMNS, TOKENS], tl.float32)
    grid_dependency_sync()
    scale = _column_scales(maxima, column, N, PARTS)
    for steps_after in range(tl.program_id(2), STEPS, tl.num_programs(2)):
        step = STEPS - 1 - steps_after
        k = tile_range(step, DEPTH)
        values = load_tile(weight, column, k, column < N, k < K, WEIGHT_STRIDES[1], WEIGHT_STRIDES[0])
        codes = _divided(values, scale[:, None]).to(tl.float8e4nv).to(tl.float16)
        rows = tl.load(
            token_codes + token.to(tl.int64)[:, None] * PADDED_K + k[None, :], (token < tokens)[:, None], 0.0
        )
        total = settled(tl.dot(codes, rows.T, total))
    scaled = total.T * tl.load(token_scales + token, token < tokens, 0.0)[:, None] * scale[None, :]
    store_tile(partials, tl.program_id(2) * tokens + token, column, token < tokens, scaled, N)
