"""Which kernels a shape gets, and their tiles."""

import math

import torch
from triton import cdiv

from muse_kernels.hopper.compile_time import rounded_up
from muse_kernels.hopper.launch import H200_SMS
from muse_kernels.pipelines.boxes import fits_tma
from muse_kernels.pipelines.heuristics import MOST_SPLITS, ProductTiling, int4_linear_tiling
from muse_kernels.pipelines.int4_linear.kernels import int4_gemm_kernel, int4_streaming_kernel, int4_widening_kernel
from muse_kernels.pipelines.int4_product.kernel import fits_product, product_launch
from muse_kernels.pipelines.plan import Buffer, Launch, Plan, Steps, Strides, planned, tile_for
from muse_kernels.pipelines.split_k import summing_steps
from muse_kernels.pipelines.tiles import has_aligned_rows, start_aligned

MOST_STREAMED_TOKENS = 64
GEMM_TILES = (128, 128), (64, 64)  # tokens by channels


def _streaming_steps(tokens: int, k: int, n: int, group: int, *strides: Strides) -> Steps:
    # Unaligned rows cannot be loaded ahead, so each step waits for memory, and more programs must share the steps.
    is_aligned = has_aligned_rows(k, strides[0]) and strides[1][0] % 16 == 0
    channels, most_slices = (16, 8) if is_aligned else (32, 4)
    tile, depth = tile_for(tokens, 16, 32), math.gcd(group, 64)
    slices, grid = tile_for(cdiv(k, depth), 2, most_slices), (cdiv(tokens, tile), cdiv(n, channels))
    steps, most_splits = cdiv(k, slices * depth), 1 if is_aligned else cdiv(2 * H200_SMS, math.prod(grid))
    split_steps = cdiv(steps, min(most_splits, MOST_SPLITS))
    splits = cdiv(steps, split_steps)
    stream = Launch(
        int4_streaming_kernel,
        (*grid, splits),
        warps=slices,
        partials="partials" if splits > 1 else None,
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
        STEPS=split_steps,
    )
    scratch, add = summing_steps(tokens, n, splits, strides[3][0], has_silu=True)
    return scratch, [stream, *add]


def _gemm_steps(tokens: int, k: int, n: int, group: int, *strides: Strides) -> Steps:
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
        (sizes for sizes in GEMM_TILES if 2 * cdiv(tokens, sizes[0]) * cdiv(n, sizes[1]) > H200_SMS), (32, 64)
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
    return {"wide": Buffer((n + tokens, sizes["PADDED_K"]))}, [widen, multiply]


def _product_steps(tiling: ProductTiling, tokens: int, k: int, n: int, group: int, *strides: Strides) -> Steps:
    x, packed, scales, bias = strides
    scratch, add = summing_steps(tokens, n, tiling.splits, bias[0], has_silu=True)
    multiply = product_launch(
        tiling,
        cdiv(tokens, tiling.height),
        n,
        k,
        group,
        (0, *packed),
        (0, *scales),
        x_stride=x[0],
        bias_stride=bias[0],
        x="x",
        bias=None if add else "bias",
        out="partials" if add else "out",
        rows=tokens,
    )
    return scratch, [multiply, *add]


@planned
def _plan(shape: torch.Size, n: int, group: int, starts_aligned: bool, *strides: Strides) -> Plan:
    tokens, k = shape
    fits = starts_aligned and fits_tma(k, strides[0]) and fits_product(k, strides[1]) and n % 2 == 0
    if fits and (tiling := int4_linear_tiling(tokens, n, k)):
        steps = _product_steps(tiling, tokens, k, n, group, *strides)
    else:
        steps = (_streaming_steps if tokens <= MOST_STREAMED_TOKENS else _gemm_steps)(tokens, k, n, group, *strides)
    return Plan(("x", "packed", "scales", "bias"), {"out": Buffer((tokens, n))}, *steps)


def run_int4_linear_silu(
    x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor, group: int
) -> torch.Tensor:
    strides = x.stride(), packed.stride(), scales.stride(), bias.stride()
    plan = _plan(x.shape, bias.numel(), group, start_aligned(x, packed), *strides)
    return plan(x, packed, scales, bias)[0]
