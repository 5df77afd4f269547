"""A BF16 matrix whose blocks are its only copy, at any batch."""

import torch

from muse_kernels.projections.heuristics import prefetch_bytes
from muse_kernels.projections.linear import LinearWeight, linear, linear_of_blocks


def without_rows(weight: LinearWeight) -> LinearWeight:
    """Frees the rows but keeps their shape. They read as NaN, so that a stray reader cannot go unnoticed."""
    return weight._replace(rows=weight.rows.new_full((), torch.nan).expand_as(weight.rows)) if weight.blocks else weight


def has_rows(weight: LinearWeight) -> bool:
    return any(weight.rows.stride())


def packed_linear(x: torch.Tensor, weight: LinearWeight) -> torch.Tensor:
    """Multiplies by any weight, within a chain of kernels.

    It starts on the blocks early, so the previous kernel must not write them.
    """
    if has_rows(weight):
        return linear(x, weight)
    n, _, k = weight.rows.shape
    return linear_of_blocks(x, weight, prefetch_bytes(len(x), n, k))
