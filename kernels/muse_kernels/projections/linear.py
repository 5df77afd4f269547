"""A linear layer without bias."""

import torch

from muse_kernels.projections.general import general_linear
from muse_kernels.projections.tilings import linear_tiling


def prepare_linear(weight: torch.Tensor) -> torch.Tensor:
    """`[n, k]` -> BF16 `[n, parts, k]`. An FP32 weight becomes a high and a low half, which keep 16 bits of it."""
    high = weight.bfloat16()
    return torch.stack([high] if weight.dtype == torch.bfloat16 else [high, (weight - high).bfloat16()], dim=1)


def linear(x: torch.Tensor, weight: torch.Tensor, n: int | None = None) -> torch.Tensor:
    """BF16 `x [tokens, k]` times the first `n` rows of a prepared weight, in that weight's original dtype."""
    weight = weight[:n]
    return general_linear(x, weight, linear_tiling(len(x), len(weight), x.shape[1]))
