"""The three launches and their tiles."""

from typing import Any

import torch
from triton import cdiv

from muse_kernels.hopper.compile_time import rounded_up
from muse_kernels.hopper.launch import H200_SMS
from muse_kernels.pipelines.fp8_linear.kernels import fp8_gemm_kernel, fp8_quantising_kernel, fp8_scaling_kernel
from muse_kernels.pipelines.plan import Buffer, Launch, Plan, Strides, planned, tile_for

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


@planned
def _plan(shape: torch.Size, n: int, *strides: Strides) -> Plan:
    (tokens, k), (x, gamma, weight, bias) = shape, strides
    multiply, padded_k = _gemm_launch(tokens, n, k, bias[0])
    parts, bands = min(MOST_PARTS, cdiv(k, BAND_DEPTH)), cdiv(n, BAND)
    sizes: dict[str, Any] = {"N": n, "K": k, "PADDED_K": padded_k, "WEIGHT_STRIDES": weight, "PARTS": parts}
    scale = Launch(
        fp8_scaling_kernel,
        (tokens + parts * bands,),
        warps=8,
        **sizes,
        tokens=tokens,
        X_STRIDE=x[0],
        ROW_STRIDES=(x[1], gamma[0]),
        COLUMNS=BAND,
        DEPTH=BAND_DEPTH,
        ROW_DEPTH=tile_for(k, 256, 8192),
    )
    quantise = Launch(fp8_quantising_kernel, (bands, padded_k // BAND_DEPTH), **sizes, COLUMNS=BAND, DEPTH=BAND_DEPTH)
    scratch = {
        "token_codes": Buffer((tokens, padded_k), torch.float8_e4m3fn),
        "token_scales": Buffer((tokens,), torch.float32),
        "maxima": Buffer((parts, n), torch.float32),
        "column_codes": Buffer((n, padded_k), torch.float8_e4m3fn),
        "column_scales": Buffer((n,), torch.float32),
    }
    return Plan(("x", "gamma", "weight", "bias"), {"out": Buffer((tokens, n))}, scratch, [scale, quantise, multiply])


def run_rmsnorm_fp8_linear(
    x: torch.Tensor, gamma: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor
) -> torch.Tensor:
    plan = _plan(x.shape, bias.numel(), x.stride(), gamma.stride(), weight.stride(), bias.stride())
    return plan(x, gamma, weight, bias)[0]
