"""A BF16 matrix whose blocks are its only copy, at any batch."""

import torch

from muse_kernels.projections.linear import PREFETCH_BYTES, LinearWeight, linear
from muse_kernels.projections.prefill_gemm import packed_gemm
from muse_kernels.projections.skinny.kernel import skinny_linear
from muse_kernels.projections.tilings import skinny_tiling


def without_rows(weight: LinearWeight) -> LinearWeight:
    """The rows keep their shape but no memory. They read as NaN, so that a stray reader cannot go unnoticed."""
    return weight._replace(rows=weight.rows.new_full((), torch.nan).expand_as(weight.rows)) if weight.blocks else weight


def has_rows(weight: LinearWeight) -> bool:
    return any(weight.rows.stride())


def packed_linear(x: torch.Tensor, weight: LinearWeight) -> torch.Tensor:
    """`linear`, also for a weight `without_rows`. The previous kernel must not write the weight."""
    if has_rows(weight):
        return linear(x, weight)
    n, parts, k = weight.rows.shape
    assert weight.blocks and weight.bias is None
    if tiling := skinny_tiling(len(x), n, k, parts):
        return skinny_linear(x, weight.blocks, n, parts, tiling, PREFETCH_BYTES)
    assert parts == 1
    return packed_gemm(x, weight.blocks)
