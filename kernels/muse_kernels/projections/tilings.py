"""From a projection's shape to the way it is computed, as measured on an H200."""

from muse_kernels.hopper.compile_time import padded
from muse_kernels.hopper.tables import tiling_for
from muse_kernels.projections.banded.blocks import BAND_HEIGHT, BLOCK_DEPTH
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
# The teams of a CTA -> a split of K -> the most bands that it suits. CTAs of one team are small enough to share an SM.
MOST_BANDS = {2: {8: 16, 4: 28, 3: 40, 2: 66}, 1: {8: 16, 4: 100, 2: 132}}
UNEVEN_BANDS = range(133, 200)  # some SMs get two and the rest one, which above 16 tokens loses to cuBLAS
LEAST_FITTED_BLOCKS = 8  # along K, for each CTA
LEAST_FITTED_WEIGHTS = 1 << 21
CUBLAS_TOKENS = range(129, 257)
CUBLAS_SHAPES = {(2304, 8192, 1), (8192, 1024, 1), (8192, 4096, 1)}


def is_cublas_quicker(tokens: int, n: int, k: int, parts: int) -> bool:
    if banded_tiling(tokens, n, k, parts) is None:
        return parts == 1  # quicker than the general path
    return tokens in CUBLAS_TOKENS and (n, k, parts) in CUBLAS_SHAPES


def _fitted_tilings(n: int, k: int) -> dict[int, BandedTiling | None]:
    """For any other BF16 matrix of whole blocks: K is split as far as there are SMs for it."""
    bands, blocks = n // BAND_HEIGHT.value, k // BLOCK_DEPTH.value
    if n % BAND_HEIGHT.value or k % BLOCK_DEPTH.value or n * k < LEAST_FITTED_WEIGHTS or blocks < LEAST_FITTED_BLOCKS:
        return {}
    teams = 1 if blocks % 2 else 2
    suited = (splits for splits, most in MOST_BANDS[teams].items() if bands <= most)
    splits = next((splits for splits in suited if blocks >= LEAST_FITTED_BLOCKS * splits), 1)
    sizes = (8, 16) if bands in UNEVEN_BANDS else (8, 16, 32)
    return {tokens: BandedTiling(tokens, splits, teams=teams, stages=6) for tokens in sizes}


def banded_tiling(tokens: int, n: int, k: int, parts: int) -> BandedTiling | None:
    tilings = BANDED_TILINGS.get((n, k, parts)) or (_fitted_tilings(n, k) if parts == 1 else {})
    return tiling_for(tokens, tilings, None)


def general_tiling(tokens: int) -> LinearTiling:
    if tokens <= 64:
        return LinearTiling(rows=64, tokens=max(16, padded(tokens)), depth=128, stages=5)
    return LinearTiling(rows=128, tokens=128, depth=64, stages=4, warps=8)
