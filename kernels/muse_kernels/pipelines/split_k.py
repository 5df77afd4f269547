"""The last launch of a product whose programs split K: it adds their FP32 `partials [splits, tokens, N]`."""

import torch
import triton
import triton.language as tl

from muse_kernels.hopper.compile_time import padded
from muse_kernels.hopper.launch import grid_dependency_sync
from muse_kernels.pipelines.plan import Buffer, Launch, Steps
from muse_kernels.pipelines.tiles import load_tile, silu, tile_range

SUMMED_VALUES = tl.constexpr(256)  # of the output, by one program


@triton.jit
def split_steps(steps: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first and the end of this program's even share of the steps. The grid's last axis is the splits."""
    split, splits = tl.program_id(2), tl.num_programs(2)
    return split * steps // splits, (split + 1) * steps // splits


@triton.jit
def split_summing_kernel(
    partials: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    N: tl.constexpr,
    BIAS_STRIDE: tl.constexpr,
    SPLITS: tl.constexpr,
    HAS_SILU: tl.constexpr,
) -> None:
    place, split = tile_range(tl.program_id(0), SUMMED_VALUES), tl.arange(0, padded(SPLITS))
    grid_dependency_sync()
    total = tl.load(bias + place % N * BIAS_STRIDE).to(tl.float32)
    total += tl.sum(load_tile(partials, split, place, split < SPLITS, place < size, size, 1), 0)
    tl.store(out + place, (silu(total) if HAS_SILU else total).to(tl.bfloat16), place < size)


def summing_steps(tokens: int, n: int, splits: int, bias_stride: int, has_silu: bool) -> Steps:
    """None for a single split, whose programs finish the output themselves."""
    if splits == 1:
        return {}, []
    launch = Launch(
        split_summing_kernel,
        (triton.cdiv(tokens * n, SUMMED_VALUES.value),),
        size=tokens * n,
        N=n,
        BIAS_STRIDE=bias_stride,
        SPLITS=splits,
        HAS_SILU=has_silu,
    )
    return {"partials": Buffer((splits, tokens, n), torch.float32)}, [launch]
