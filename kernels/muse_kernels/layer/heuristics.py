"""From the batch to the way that a layer's own steps are computed, as measured on an H200."""

from muse_kernels.hopper.tables import tiling_for
from muse_kernels.projections.gemm.plan import GemmTiling
from muse_kernels.projections.skinny.plan import SkinnyTiling

MOST_DECODE_TOKENS = 256  # The skinny kernel is tuned for up to this many. A larger batch is a prefill.
# A router has too few rows to fill the GPU with whole tiles, so K stays split until there are enough tokens.
ROUTER_TILINGS = {
    most: SkinnyTiling(128, splits, n_tiles=2, k_slices=1, overlaps=True)
    for most, splits in ((512, 4), (1024, 3), (2048, 2))
}
LARGE_ROUTER_TILING = SkinnyTiling(128, 1, n_tiles=2, k_slices=1, overlaps=True)
POOLER_TILING = GemmTiling(heights=(256, 224, 192, 176, 152, 128, 96))  # only the GPU knows how many tokens it has


def prefill_router_tiling(tokens: int) -> SkinnyTiling:
    return tiling_for(tokens, ROUTER_TILINGS, LARGE_ROUTER_TILING)
