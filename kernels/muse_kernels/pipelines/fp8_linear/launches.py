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
from muse_kernels.pipelines.plan import Buffer, Launch, Plan, Steps, Strides, planned, tile_for
from muse_kernels.pipelines.split_k import MOST_SPLITS, summing_launch

MOST_STREAMED_TOKENS = 128
COLUMNS = 64  # of every tile of the weight
MOST_PARTS = 16


def _fp8_streaming_steps(sizes: dict[str, Any], bias_stride: int) -> Steps:
    tokens, n, depth = sizes["tokens"], sizes["N"], 64
    splits = min(MOST_SPLITS, sizes["PADDED_K"] // depth, cdiv(4 if tokens <= 16 else 3 * H200_SMS, cdiv(n, COLUMNS)))
    stream = Launch(
        fp8_streaming_kernel, (cdiv(n, COLUMNS), splits), **sizes, TOKENS=tile_for(tokens, 16, 128), DEPTH=depth
    )
    scratch = {
        "token_codes": Buffer((tokens, sizes["PADDED_K"]), torch.float16),
        "partials": Buffer((splits, tokens, n), torch.float32),
    }
    return scratch, [stream, summing_launch(tokens, n, splits, bias_stride, has_silu=False)]


def _fp8_gemm_steps(sizes: dict[str, Any], bias_stride: int) -> Steps:
    tokens, n, padded_k = sizes["tokens"], sizes["N"], sizes["PADDED_K"]
    is_large = cdiv(tokens, 128) * cdiv(n, COLUMNS) >= H200_SMS
    tile, depth = (128, 128) if is_large else (tile_for(tokens, 16, 32 if tokens <= 128 else 64), 256)
    quantise = Launch(fp8_quantising_kernel, (cdiv(n, COLUMNS), padded_k // 128), warps=4, **sizes, DEPTH=128)
    multiply = Launch(
        fp8_gemm_kernel,
        (cdiv(tokens, tile), cdiv(n, COLUMNS)),
        stages=4,
        **sizes,
        BIAS_STRIDE=bias_stride,
        TOKENS=tile,
        DEPTH=depth,
    )
    scratch = {
        "token_codes": Buffer((tokens, padded_k), torch.float8_e4m3fn),
        "column_codes": Buffer((n, padded_k), torch.float8_e4m3fn),
        "column_scales": Buffer((n,), torch.float32),
    }
    return scratch, [quantise, multiply]


@planned
def _plan(shape: torch.Size, n: int, *strides: Strides) -> Plan:
    (tokens, k), (x, gamma, weight, bias), depth = shape, strides, 128
    parts = min(MOST_PARTS, cdiv(k, depth))
    sizes: dict[str, Any] = {"tokens": tokens, "N": n, "K": k, "PADDED_K": rounded_up(k, 256), "PARTS": parts}
    sizes |= {"WEIGHT_STRIDES": weight, "COLUMNS": COLUMNS}
    scale = Launch(
        fp8_scaling_kernel,
        (tokens + parts * cdiv(n, COLUMNS),),
        warps=8,
        **sizes,
        X_STRIDES=x,
        GAMMA_STRIDE=gamma[0],
        DEPTH=depth,
        ROW_DEPTH=tile_for(k, 256, 8192),
    )
    scratch, launches = (_fp8_streaming_steps if tokens <= MOST_STREAMED_TOKENS else _fp8_gemm_steps)(sizes, bias[0])
    scratch |= {"token_scales": Buffer((tokens,), torch.float32), "maxima": Buffer((parts, n), torch.float32)}
    return Plan(("x", "gamma", "weight", "bias"), {"out": Buffer((tokens, n))}, scratch, [scale, *launches])


def run_rmsnorm_fp8_linear(
    x: torch.Tensor, gamma: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor
) -> torch.Tensor:
    plan = _plan(x.shape, bias.numel(), x.stride(), gamma.stride(), weight.stride(), bias.stride())
    return plan(x, gamma, weight, bias)[0]
