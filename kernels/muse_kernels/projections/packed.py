"""A BF16 matrix whose blocks are its only copy, at any batch."""

import torch

from muse_kernels.projections.heuristics import any_batch_tiling, chained_tiling, gemm_tiling
from muse_kernels.projections.linear import MOST_PACKED_TOKENS, LinearWeight, linear, tuned_linear
from muse_kernels.projections.packed_gemm import packed_gemm
from muse_kernels.projections.skinny.kernel import skinny_linear


def without_rows(weight: LinearWeight) -> LinearWeight:
    """The rows keep their shape but no memory. They read as NaN, so that a stray reader cannot go unnoticed."""
    return weight._replace(rows=weight.rows.new_full((), torch.nan).expand_as(weight.rows)) if weight.blocks else weight


def has_rows(weight: LinearWeight) -> bool:
    return any(weight.rows.stride())


def _prefill_linear(x: torch.Tensor, weight: LinearWeight) -> torch.Tensor:
    n, parts, k = weight.rows.shape
    assert weight.blocks
    if len(x) > MOST_PACKED_TOKENS and parts == 1:
        return packed_gemm(x, weight.blocks, n, gemm_tiling(len(x), n), weight.bias)
    return skinny_linear(x, weight.blocks, n, parts, any_batch_tiling(len(x), n, k, parts), bias=weight.bias)


def linear_of_blocks(x: torch.Tensor, weight: LinearWeight) -> torch.Tensor:
    """`linear` for a weight `without_rows`."""
    out = tuned_linear(x, weight, len(weight.rows), weight.bias)
    return _prefill_linear(x, weight) if out is None else out


def packed_linear(x: torch.Tensor, weight: LinearWeight) -> torch.Tensor:
    """For any weight, in a chain of kernels. It starts on blocks early, so the previous kernel must not write them."""
    if has_rows(weight):
        return linear(x, weight)
    n, parts, k = weight.rows.shape
    if weight.blocks and (chained := chained_tiling(len(x), n, k, parts)):
        return skinny_linear(x, weight.blocks, n, parts, *chained, weight.bias)
    return _prefill_linear(x, weight)
