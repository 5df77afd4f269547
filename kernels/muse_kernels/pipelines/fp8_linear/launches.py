"""The three launches and their tiles."""

from typing import Any

import torch
from triton import cdiv

from muse_kernels.hopper.compile_time import rounded_up
from muse_kernels.hopper.launch import H200_SMS
from muse_kernels.pipelines.fp8_linear.kernels import (
    fp8_gemm_kernel,
    fp8_quantising_kernel,
    fp8_scaling_kernel,
    fp8_streaming_kernel,
)
from muse_kernels.pipelines.heuristics import Tiling, fp8_streaming_tiling
from muse_kernels.pipelines.plan import Buffer, Launch, Plan, Steps, Strides, planned, tile_for
from muse_kernels.pipelines.split_k import summing_steps
from muse_kernels.pipelines.tiles import has_aligned_rows

BAND, BAND_DEPTH = 64, 128  # the columns and rows of a tile of the weight, as it is quantised
MOST_PARTS = 16  # of K, whose maxima are found apart
COLUMNS = 64  # of the product's tile


def _gemm_launch(tokens: int, n: int, k: int, bias_stride: int) -> tuple[Launch, int]:
    """And the length to which it needs the rows padded."""
    if cdiv(tokens, 128) * cdiv(n, COLUMNS) >= H200_SMS:
        tile, depth = 128, 128
    elif tokens > 128:
        tile, depth = 64, tile_for(k, 128, 256)
    else:  # a program has an SM to itself, and must cover its own latency
        tile, depth = tile_for(tokens, 16, 32), tile_for(k, 128, 512)
    padded_k = rounded_up(k, depth)
    launch = Launch(
        fp8_gemm_kernel,
        (cdiv(tokens, tile), cdiv(n, COLUMNS)),
        stages=4,
        tokens=tokens,
        N=n,
        PADDED_K=padded_k,
        BIAS_STRIDE=bias_stride,
        TOKENS=tile,
        COLUMNS=COLUMNS,
        DEPTH=depth,
    )
    return launch, padded_k


def _quantised_steps(tokens: int, sizes: dict[str, Any], bias_stride: int) -> tuple[Steps, int]:
    """The launches after the first, and the length to which they need the rows padded."""
    n = sizes["N"]
    multiply, padded_k = _gemm_launch(tokens, n, sizes["K"], bias_stride)
    grid = cdiv(n, BAND), cdiv(padded_k, BAND_DEPTH)
    quantise = Launch(fp8_quantising_kernel, grid, **sizes, PADDED_K=padded_k, COLUMNS=BAND, DEPTH=BAND_DEPTH)
    scratch = {
        "token_codes": Buffer((tokens, padded_k), torch.float8_e4m3fn),
        "column_codes": Buffer((n, padded_k), torch.float8_e4m3fn),
        "column_scales": Buffer((n,), torch.float32),
    }
    return (scratch, [quantise, multiply]), padded_k


def _streaming_steps(tiling: Tiling, tokens: int, sizes: dict[str, Any], bias_stride: int) -> tuple[Steps, int]:
    """The launches after the first, and the length to which they need the rows padded."""
    padded_k = rounded_up(sizes["K"], tiling.depth)
    stream = Launch(
        fp8_streaming_kernel,
        tiling.grid(tokens, sizes["N"]),
        tiling.warps,
        tiling.stages,
        **sizes,
        tokens=tokens,
        PADDED_K=padded_k,
        TOKENS=tiling.rows,
        COLUMNS=tiling.columns,
        DEPTH=tiling.depth,
    )
    scratch, add = summing_steps(tokens, sizes["N"], tiling.splits, bias_stride, has_silu=False)
    return (scratch | {"token_codes": Buffer((tokens, padded_k), torch.float16)}, [stream, *add]), padded_k


@planned
def _plan(shape: torch.Size, n: int, *strides: Strides) -> Plan:
    (tokens, k), (x, gamma, weight, bias) = shape, strides
    parts = min(MOST_PARTS, cdiv(k, BAND_DEPTH))
    sizes: dict[str, Any] = {"N": n, "K": k, "WEIGHT_STRIDES": weight, "PARTS": parts}
    if has_aligned_rows(n, weight) and (tiling := fp8_streaming_tiling(tokens, n, k)):
        (scratch, multiply), padded_k = _streaming_steps(tiling, tokens, sizes, bias[0])
    else:
        (scratch, multiply), padded_k = _quantised_steps(tokens, sizes, bias[0])
    scale = Launch(
        fp8_scaling_kernel,
        (tokens + parts * cdiv(n, BAND),),
        warps=8,
        **sizes,
        tokens=tokens,
        PADDED_K=padded_k,
        X_STRIDE=x[0],
        ROW_STRIDES=(x[1], gamma[0]),
        COLUMNS=BAND,
        DEPTH=BAND_DEPTH,
        ROW_DEPTH=tile_for(k, 256, 8192),
    )
    scratch |= {"token_scales": Buffer((tokens,), torch.float32), "maxima": Buffer((parts, n), torch.float32)}
    return Plan(("x", "gamma", "weight", "bias"), {"out": Buffer((tokens, n))}, scratch, [scale, *multiply])


def run_rmsnorm_fp8_linear(
    x: torch.Tensor, gamma: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor
) -> torch.Tensor:
    plan = _plan(x.shape, bias.numel(), x.stride(), gamma.stride(), weight.stride(), bias.stride())
    return plan(x, gamma, weight, bias)[0]
