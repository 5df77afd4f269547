"""The two launches and their tiles."""

import torch
from triton import cdiv

from muse_kernels.hopper.compile_time import rounded_up
from muse_kernels.hopper.launch import H200_SMS
from muse_kernels.pipelines.fp8_linear.kernels import fp8_gemm_kernel, fp8_quantising_kernel
from muse_kernels.pipelines.plan import Buffer, Launch, Plan, Strides, planned, tile_for

BAND = 16  # columns that are quantised together: one sector of 32 bytes in each row
COLUMNS = 64  # of the product's tile


@planned
def _plan(tokens: int, k: int, n: int, *strides: Strides) -> Plan:
    is_large = cdiv(tokens, 128) * cdiv(n, COLUMNS) >= H200_SMS
    tile, depth = (128, 128) if is_large else (tile_for(tokens, 16, 32 if tokens <= 128 else 64), tile_for(k, 128, 256))
    bands, column_depth = cdiv(n, BAND), tile_for(k, 128, 1024)
    splits = max(1, min(H200_SMS // bands, cdiv(2 * k, column_depth)))
    padded_k = rounded_up(k, depth)
    quantise = Launch(
        fp8_quantising_kernel,
        (bands * splits + tokens,),
        warps=16,
        N=n,
        K=k,
        PADDED_K=padded_k,
        X_STRIDES=strides[0],
        GAMMA_STRIDE=strides[1][0],
        WEIGHT_STRIDES=strides[2],
        COLUMNS=BAND,
        COLUMN_DEPTH=column_depth,
        SPLITS=splits,
        ROW_DEPTH=tile_for(k, 256, 2048),
    )
    multiply = Launch(
        fp8_gemm_kernel,
        (cdiv(tokens, tile), cdiv(n, COLUMNS)),
        stages=4,
        tokens=tokens,
        N=n,
        PADDED_K=padded_k,
        BIAS_STRIDE=strides[3][0],
        TOKENS=tile,
        COLUMNS=COLUMNS,
        DEPTH=depth,
    )
    scratch = {
        "codes": Buffer((n + tokens, padded_k), torch.float8_e4m3fn),
        "scales": Buffer((n + tokens,), torch.float32),
    }
    return Plan(("x", "gamma", "weight", "bias"), {"out": Buffer((tokens, n))}, scratch, [quantise, multiply])


def run_rmsnorm_fp8_linear(
    x: torch.Tensor, gamma: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor
) -> torch.Tensor:
    plan = _plan(*x.shape, bias.numel(), x.stride(), gamma.stride(), weight.stride(), bias.stride())
    return plan(x, gamma, weight, bias)[0]
