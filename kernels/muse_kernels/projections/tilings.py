"""From a projection's shape to the way it is computed, as measured on an H200."""

from muse_kernels.hopper.compile_time import padded
from muse_kernels.hopper.tables import tiling_for
from muse_kernels.projections.banded.plan import BandedTiling
from muse_kernels.projections.general import LinearTiling


def _streaming(splits: int) -> dict[int, BandedTiling | None]:
    """Up to 32 tokens the time is one read of the weights. More stages only delay the first."""
    return {tokens: BandedTiling(tokens, splits, stages=6) for tokens in (8, 16, 32)}


def _wide(splits: int) -> dict[int, BandedTiling | None]:
    return {128: BandedTiling(128, splits), 256: BandedTiling(128, splits, bands=2, teams=1)}


# (n, k, parts) -> the most tokens that a tiling serves -> the tiling. Clusters of more than two CTAs cannot use
# every SM, so those tilings either leave some SMs free or are small enough to share them.
BANDED_TILINGS = {
    (2304, 8192, 1): _streaming(3) | _wide(3),
    (8192, 1024, 1): _streaming(1) | _wide(1),
    (4096, 8192, 1): _streaming(2) | _wide(2),
    (1024, 4096, 1): _streaming(8),
    (8192, 4096, 1): _streaming(1) | _wide(1),
    (256, 8192, 2): _streaming(8) | {128: BandedTiling(64, 8, 1, 1, stages=6), 256: BandedTiling(128, 8, 2, 1)},
}
CUBLAS_TOKENS = range(129, 257)
CUBLAS_SHAPES = {(2304, 8192, 1), (8192, 1024, 1), (8192, 4096, 1)}


def is_cublas_quicker(tokens: int, n: int, k: int, parts: int) -> bool:
    return tokens in CUBLAS_TOKENS and (n, k, parts) in CUBLAS_SHAPES


def banded_tiling(tokens: int, n: int, k: int, parts: int) -> BandedTiling | None:
    return tiling_for(tokens, BANDED_TILINGS.get((n, k, parts), {}), None)


def general_tiling(tokens: int) -> LinearTiling:
    if tokens <= 64:
        return LinearTiling(rows=64, tokens=max(16, padded(tokens)), depth=128, stages=5)
    return LinearTiling(rows=128, tokens=128, depth=64, stages=4, warps=8)
