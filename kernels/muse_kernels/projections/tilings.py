"""From a projection's shape to the way it is computed, as measured on an H200."""

from muse_kernels.hopper.compile_time import padded
from muse_kernels.hopper.launch import INTERPRETED
from muse_kernels.hopper.tables import tiling_for
from muse_kernels.projections.blocks import BLOCK_K, BLOCK_N
from muse_kernels.projections.general import LinearTiling
from muse_kernels.projections.skinny.plan import SkinnyTiling


def _streaming(splits: int) -> dict[int, SkinnyTiling | None]:
    """Up to 32 tokens the time is one read of the weights. More stages only delay the first."""
    return {tokens: SkinnyTiling(tokens, splits, stages=6) for tokens in (8, 16, 32)}


def _wide(splits: int) -> dict[int, SkinnyTiling | None]:
    return {128: SkinnyTiling(128, splits), 256: SkinnyTiling(128, splits, n_tiles=2, k_slices=1)}


# (n, k, parts) -> the most tokens that a tiling serves -> the tiling. Clusters of more than two CTAs cannot use
# every SM, so those tilings either leave some SMs free or are small enough to share them.
SKINNY_TILINGS = {
    (2304, 8192, 1): _streaming(3) | _wide(3),
    (8192, 1024, 1): _streaming(1) | _wide(1),
    (4096, 8192, 1): _streaming(2) | _wide(2),
    (1024, 4096, 1): _streaming(8),
    (8192, 4096, 1): _streaming(1) | _wide(1),
    (256, 8192, 2): _streaming(8)
    | {128: SkinnyTiling(64, 8, k_slices=1, stages=6), 256: SkinnyTiling(128, 8, n_tiles=2, k_slices=1)},
}
# A CTA's K slices -> a split of K -> the most N tiles that it suits. CTAs of one slice can share an SM.
MOST_N_TILES = {2: {8: 16, 4: 28, 3: 40, 2: 66}, 1: {8: 16, 4: 100, 2: 132}}
UNEVEN_N_TILES = range(133, 200)  # some SMs get two and the rest one, which above 16 tokens loses to cuBLAS
LEAST_FITTED_BLOCKS = 8  # along K, for each CTA
LEAST_FITTED_WEIGHTS = 1 << 21
CUBLAS_TOKENS = range(129, 257)
CUBLAS_SHAPES = {(2304, 8192, 1), (8192, 1024, 1), (8192, 4096, 1)}


def is_cublas_quicker(tokens: int, n: int, k: int, parts: int) -> bool:
    if skinny_tiling(tokens, n, k, parts) is None:
        return parts == 1  # quicker than the general path
    return tokens in CUBLAS_TOKENS and (n, k, parts) in CUBLAS_SHAPES


def _fitted_tilings(n: int, k: int) -> dict[int, SkinnyTiling | None]:
    """For any other BF16 matrix of whole blocks: K is split as far as there are SMs for it."""
    n_tiles, blocks = n // BLOCK_N.value, k // BLOCK_K.value
    if n % BLOCK_N.value or k % BLOCK_K.value or n * k < LEAST_FITTED_WEIGHTS or blocks < LEAST_FITTED_BLOCKS:
        return {}
    k_slices = 1 if blocks % 2 else 2
    suited = (splits for splits, most in MOST_N_TILES[k_slices].items() if n_tiles <= most)
    splits = next((splits for splits in suited if blocks >= LEAST_FITTED_BLOCKS * splits), 1)
    sizes = (8, 16) if n_tiles in UNEVEN_N_TILES else (8, 16, 32)
    return {tokens: SkinnyTiling(tokens, splits, k_slices=k_slices, stages=6) for tokens in sizes}


def skinny_tiling(tokens: int, n: int, k: int, parts: int) -> SkinnyTiling | None:
    tilings = SKINNY_TILINGS.get((n, k, parts)) or (_fitted_tilings(n, k) if parts == 1 else {})
    return tiling_for(tokens, tilings, None)


def general_tiling(tokens: int) -> LinearTiling:
    if INTERPRETED:  # whose time goes by the number of steps
        return LinearTiling(rows=256, tokens=16, depth=256, stages=1)
    if tokens <= 64:
        return LinearTiling(rows=64, tokens=max(16, padded(tokens)), depth=128, stages=5)
    return LinearTiling(rows=128, tokens=128, depth=64, stages=4, warps=8)
