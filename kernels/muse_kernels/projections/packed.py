"""A BF16 matrix whose blocks are its only copy, at any batch."""

import torch

from muse_kernels.hopper.tables import tiling_for
from muse_kernels.projections.banded.gemm import packed_gemm
from muse_kernels.projections.banded.kernel import banded_linear
from muse_kernels.projections.banded.plan import BandedTiling
from muse_kernels.projections.linear import PREFETCH_BYTES, LinearWeight, linear
from muse_kernels.projections.tilings import banded_tiling

# A router has too few rows to fill the GPU with whole tiles, so K stays split until there are enough tokens.
FP32_PREFILL_TILINGS = {
    most: BandedTiling(128, splits, bands=2, teams=1) for most, splits in ((512, 4), (1024, 3), (2048, 2))
}
LARGE_FP32_PREFILL_TILING = BandedTiling(128, 1, bands=2, teams=1)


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
    assert weight.blocks
    tiling = banded_tiling(len(x), n, k, parts)
    if parts == 2:
        tiling = tiling or tiling_for(len(x), FP32_PREFILL_TILINGS, LARGE_FP32_PREFILL_TILING)
    return (
        banded_linear(x, weight.blocks, n, parts, tiling, PREFETCH_BYTES) if tiling else packed_gemm(x, weight.blocks)
    )
