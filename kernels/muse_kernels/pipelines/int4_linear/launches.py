"""Which kernels a shape gets, and their tiles."""

import math

import torch
from triton import cdiv

from muse_kernels.hopper.compile_time import rounded_up
from muse_kernels.hopper.launch import H200_SMS
from muse_kernels.pipelines.int4_linear.kernels import int4_gemm_kernel, int4_streaming_kernel, int4_widening_kernel
from muse_kernels.pipelines.launch import Launch, Strides, planned, tile_for

MOST_STREAMED_TOKENS = 64
GEMM_TILES = (128, 128), (64, 64)  # tokens by channels


@planned
def _streaming_launch(tokens: int, k: int, n: int, group: int, *strides: Strides) -> Launch:
    tile, channels, depth = tile_for(tokens, 16, 32), 16, math.gcd(group, 64)
    slices = tile_for(cdiv(k, depth), 2, 8)
    return Launch(
        int4_streaming_kernel,
        (cdiv(tokens, tile), cdiv(n, channels)),
        warps=slices,
        tokens=tokens,
        N=n,
        K=k,
        GROUP=group,
        X_STRIDES=strides[0],
        PACKED_STRIDES=strides[1],
        SCALE_STRIDES=strides[2],
        BIAS_STRIDE=strides[3][0],
        TOKENS=tile,
        CHANNELS=channels,
        DEPTH=depth,
        SLICES=slices,
    )


@planned
def _gemm_launches(tokens: int, k: int, n: int, group: int, *strides: Strides) -> tuple[int, Launch, Launch]:
    depth, rows, chunk = math.gcd(group, 128), 16, 256
    sizes = {"tokens": tokens, "N": n, "PADDED_K": rounded_up(k, depth)}
    widen = Launch(
        int4_widening_kernel,
        (cdiv(n, rows) + cdiv(tokens, rows), cdiv(k, chunk)),
        **sizes,
        K=k,
        X_STRIDES=strides[0],
        PACKED_STRIDES=strides[1],
        ROWS=rows,
        DEPTH=chunk,
    )
    # The largest tiles that leave no more than half of the SMs idle.
    tile, channels = next(
        (own for own in GEMM_TILES if 2 * cdiv(tokens, own[0]) * cdiv(n, own[1]) > H200_SMS), (32, 64)
    )
    grid = cdiv(tokens, tile), cdiv(n, channels)
    multiply = Launch(
        int4_gemm_kernel,
        grid,
        warps=channels // 16,
        **sizes,
        GROUP=group,
        SCALE_STRIDES=strides[2],
        BIAS_STRIDE=strides[3][0],
        TOKENS=tile,
        CHANNELS=channels,
        DEPTH=depth,
        STAGES=6 if channels == 64 and math.prod(grid) <= H200_SMS else 3,  # a lone program must cover its own latency
    )
    return sizes["PADDED_K"], widen, multiply


def run_int4_linear_silu(
    x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor, group: int
) -> torch.Tensor:
    (tokens, k), n = x.shape, bias.numel()
    form, out = (
        (tokens, k, n, group, x.stride(), packed.stride(), scales.stride(), bias.stride()),
        x.new_empty(tokens, n),
    )
    if tokens <= MOST_STREAMED_TOKENS:
        _streaming_launch(*form)(x, packed, scales, bias, out)
    else:
        padded_k, widen, multiply = _gemm_launches(*form)
        widen(x, packed, wide := x.new_empty(n + tokens, padded_k))
        multiply(wide, scales, bias, out)
    return out
