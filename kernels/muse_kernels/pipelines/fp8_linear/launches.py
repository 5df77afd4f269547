"""The two launches and their tiles."""

import torch
from triton import cdiv

from muse_kernels.hopper.compile_time import rounded_up
from muse_kernels.hopper.launch import H200_SMS
from muse_kernels.pipelines.fp8_linear.kernels import fp8_gemm_kernel, fp8_quantising_kernel
from muse_kernels.pipelines.launch import Launch, Strides, planned, tile_for


@planned
def _launches(tokens: int, k: int, n: int, *strides: Strides) -> tuple[int, Launch, Launch]:
    depth, band = 128, 16  # a band's rows are one sector of 32 bytes each
    padded_k = rounded_up(k, depth)
    quantise = Launch(
        fp8_quantising_kernel,
        (cdiv(n, band) + tokens,),
        warps=8,
        N=n,
        K=k,
        PADDED_K=padded_k,
        X_STRIDES=strides[0],
        GAMMA_STRIDE=strides[1][0],
        WEIGHT_STRIDES=strides[2],
        COLUMNS=band,
        COLUMN_DEPTH=tile_for(k, 128, 256),
        ROW_DEPTH=tile_for(k, 256, 2048),
    )
    columns = 128 if 2 * cdiv(tokens, 128) * cdiv(n, 128) > H200_SMS else 64
    tile = tile_for(tokens, 16, columns)
    multiply = Launch(
        fp8_gemm_kernel,
        (cdiv(tokens, tile), cdiv(n, columns)),
        warps=columns // 16,
        stages=4,
        tokens=tokens,
        N=n,
        PADDED_K=padded_k,
        BIAS_STRIDE=strides[3][0],
        TOKENS=tile,
        COLUMNS=columns,
        DEPTH=depth,
    )
    return padded_k, quantise, multiply


def run_rmsnorm_fp8_linear(
    x: torch.Tensor, gamma: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor
) -> torch.Tensor:
    (tokens, k), n = x.shape, bias.numel()
    padded_k, quantise, multiply = _launches(tokens, k, n, x.stride(), gamma.stride(), weight.stride(), bias.stride())
    codes = x.new_empty(n + tokens, padded_k, dtype=torch.float8_e4m3fn)
    quantise(x, gamma, weight, codes, scales := x.new_empty(n + tokens, dtype=torch.float32))
    multiply(codes, scales, bias, out := x.new_empty(tokens, n))
    return out
