"""A linear layer without bias."""

from typing import NamedTuple

import torch

from muse_kernels.hopper.launch import H200_SMS, INTERPRETED, sm_count
from muse_kernels.projections.blocks import Blocks, packed_blocks, plain_blocks
from muse_kernels.projections.general import LinearTiling, general_linear
from muse_kernels.projections.skinny import skinny_linear
from muse_kernels.projections.tilings import LINEAR_TILINGS, general_tiling, linear_tiling


class LinearWeight(NamedTuple):
    rows: torch.Tensor  # BF16 [n, parts, k]
    blocks: Blocks | None  # the same for the skinny kernel, where a tiling of it has been measured


def prepare_linear(weight: torch.Tensor) -> LinearWeight:
    """An FP32 `weight [n, k]` becomes two BF16 parts, a high and a low half, which keep 16 bits of it."""
    high = weight.bfloat16()
    rows = torch.stack([high] if weight.dtype == torch.bfloat16 else [high, (weight - high).bfloat16()], dim=1)
    n, parts, k = rows.shape
    # The skinny tilings' CTAs wait for one another, so all of them must fit on the GPU at once.
    if INTERPRETED or (n, k, parts) not in LINEAR_TILINGS or sm_count(weight.device) < H200_SMS:
        return LinearWeight(rows, None)
    return LinearWeight(rows, (packed_blocks(high) if parts == 1 else None) or plain_blocks(rows.flatten(0, 1)))


def linear(x: torch.Tensor, weight: LinearWeight, n: int | None = None, prefetch: int = 0) -> torch.Tensor:
    """BF16 `x [tokens, k]` times the first `n` rows of the weight, in that weight's original dtype."""
    rows = weight.rows[:n]
    n, parts, k = rows.shape
    tiling = linear_tiling(len(x), n, k, parts)
    if tiling is None:
        return torch.nn.functional.linear(x, rows[:, 0])
    if isinstance(tiling, LinearTiling):
        return general_linear(x, rows, tiling)
    if weight.blocks is None:
        return general_linear(x, rows, general_tiling(len(x)))
    return skinny_linear(x, weight.blocks, n, parts, tiling, prefetch)
