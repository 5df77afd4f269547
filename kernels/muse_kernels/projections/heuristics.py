"""From a projection's shape to the way it is computed, as measured on an H200.

Muse Spark's matrices have tables. Any other large BF16 matrix gets the tiling with the least estimated time.
"""

import functools
from typing import NamedTuple

import triton

from muse_kernels.hopper.compile_time import padded, rounded_up
from muse_kernels.hopper.launch import H200_SMS, INTERPRETED
from muse_kernels.hopper.tables import tiling_for
from muse_kernels.projections.blocks import BLOCK_K
from muse_kernels.projections.direct.plan import DirectTiling
from muse_kernels.projections.estimates import MOST_LIGHT_TOKENS, Product, gemm_estimates, skinny_estimates
from muse_kernels.projections.gemm.plan import GemmTiling
from muse_kernels.projections.general import LinearTiling
from muse_kernels.projections.skinny.plan import SkinnyTiling
from muse_kernels.projections.tiled import TILED_TOKENS, OutputTile


class RingAhead(NamedTuple):
    stages: int
    in_flight: int
    overlaps: bool


def _by_tokens(*tilings: DirectTiling) -> dict[int, DirectTiling | None]:
    return {tiling.tokens: tiling for tiling in tilings}


def _streaming(splits: int, stages: int = 6, overlaps: bool = False) -> dict[int, SkinnyTiling | None]:
    """Up to 32 tokens the time is one read of the weights. More stages only delay the first."""
    return {
        tokens: SkinnyTiling(tokens, splits, stages=stages, overlaps=overlaps and tokens == 32)
        for tokens in (8, 16, 32)
    }


def _wide(splits: int) -> dict[int, SkinnyTiling | None]:
    tiling = SkinnyTiling(128, splits, overlaps=True)
    return {128: tiling, 256: tiling._replace(n_tiles=2, k_slices=1)}


# (n, k, parts) -> the most tokens that a tiling serves -> the tiling.
DIRECT_TILINGS = {
    (2304, 8192, 1): _by_tokens(
        DirectTiling(8, strips=1, warps=8, depth=2, splits=8, registers=48),
        DirectTiling(16, strips=2, warps=8, depth=1, splits=4, registers=80),
    ),
    (8192, 1024, 1): _by_tokens(
        DirectTiling(8, strips=1, warps=8, depth=2, registers=64),
        DirectTiling(16, strips=2, warps=8, depth=1, registers=96),
    ),
    (4096, 8192, 1): _by_tokens(DirectTiling(8, strips=2, warps=16, depth=2)),
    (1024, 4096, 1): _by_tokens(DirectTiling(8, strips=2, warps=8, depth=1, splits=8)),
    (256, 8192, 2): _by_tokens(*(DirectTiling(tokens, strips=2, warps=8, depth=2, splits=8) for tokens in (8, 16))),
}
# Clusters of more than two CTAs cannot use every SM, so these either leave some SMs free or are small enough to share.
SKINNY_TILINGS = {
    (2304, 8192, 1): _streaming(3) | _wide(3),
    (8192, 1024, 1): _streaming(1, overlaps=True) | _wide(1),
    (4096, 8192, 1): _streaming(2, stages=5) | _wide(2),
    (1024, 4096, 1): _streaming(8),
    (8192, 4096, 1): _streaming(1, stages=5) | _wide(1),
    (256, 8192, 2): _streaming(8, overlaps=True)
    | _wide(8)
    | {128: SkinnyTiling(64, 8, k_slices=1, stages=6, overlaps=True)},
}
# In a chain of kernels: (n, k) -> the most tokens -> the bytes of weights that are requested before the previous kernel
# has finished. More only delay that kernel's last loads, and for wide batches the first of x.
PREFETCH_BYTES, ONE_STAGE = 8 << 20, 1
TUNED_PREFETCH_BYTES = {
    (8192, 1024): {8: 8 << 20, 32: 4 << 20, 256: ONE_STAGE},
    (4096, 8192): {32: 8 << 20, 256: ONE_STAGE},
    (8192, 4096): {32: 8 << 20, 256: 4 << 20},
}
# With an epilogue and a small batch, the weights run ahead of x: (n, k) -> the most tokens -> the ring.
RINGS_AHEAD: dict[tuple[int, int], dict[int, RingAhead | None]] = {
    (8192, 1024): {32: RingAhead(stages=8, in_flight=3, overlaps=True)},
    (4096, 8192): {32: RingAhead(stages=10, in_flight=4, overlaps=True)},
    (1024, 4096): {8: RingAhead(stages=6, in_flight=4, overlaps=False)},
    (8192, 4096): {32: RingAhead(stages=10, in_flight=5, overlaps=True)},
}
MOST_EPILOGUE_SPLITS = 6  # a CTA with an epilogue takes a whole SM, and sixteen clusters of eight do not fit
LEAST_FITTED_BLOCKS = 8  # along K
LEAST_FITTED_WEIGHTS = 1 << 21
# Up to here a matrix that has one copy keeps it in rows. Packed, it would be a fifth quicker for a few tokens, but up
# to a third slower than cuBLAS for hundreds.
MOST_ROW_MAJOR_WEIGHTS = 10_000_000
MOST_ROW_MAJOR_TOKENS = 32
ROW_MAJOR_BLOCKS = range(LEAST_FITTED_BLOCKS, 257)  # along K
MOST_CLUSTER_CTAS = 8
# Above these, plain rows are quicker than blocks: for Muse Spark's BF16 matrices, and for any other.
MOST_PACKED_TOKENS, MOST_FITTED_TOKENS = 128, 96
TILED_BATCHES = range(193, TILED_TOKENS.value + 1)
TILED_CTAS = range(120, H200_SMS + 1)
# The quickest first. Of two with one area, the one with fewer tokens reads less of shared memory.
OUTPUT_TILES = sorted(
    (OutputTile(tokens, rows) for tokens in (64, 128) for rows in (64, 72, 80, 96, 128)),
    key=lambda tile: (tile.tokens * tile.rows, tile.tokens),
)


def _is_fitted(n: int, k: int, parts: int) -> bool:
    """Whether it is a large BF16 matrix of whole blocks along K, which is tuned by rule."""
    is_whole = parts == 1 and n % 2 == 0 and k % BLOCK_K.value == 0
    return is_whole and n * k >= LEAST_FITTED_WEIGHTS and k >= LEAST_FITTED_BLOCKS * BLOCK_K.value


def direct_tiling(tokens: int, n: int, k: int, parts: int) -> DirectTiling | None:
    tilings = DIRECT_TILINGS.get((n, k, parts), {})
    if not tilings and _is_fitted(n, k, parts):  # one round, where a cluster is large enough for that
        splits = min(triton.cdiv(k, 16 * BLOCK_K.value), MOST_CLUSTER_CTAS)
        tilings = _by_tokens(DirectTiling(8, strips=1, warps=8, depth=2, splits=splits, registers=64))
    return tiling_for(tokens, tilings, None)


def most_row_major_tokens(n: int, k: int) -> int:
    """Returns the largest batch that the direct kernel takes from BF16 rows. For a large matrix cuBLAS is as quick."""
    is_whole = n % 2 == 0 and k % BLOCK_K.value == 0 and k // BLOCK_K.value in ROW_MAJOR_BLOCKS
    return MOST_ROW_MAJOR_TOKENS if is_whole and n * k <= MOST_ROW_MAJOR_WEIGHTS else 0


def row_major_tiling(tokens: int, k: int) -> DirectTiling:
    """It takes one round, where a cluster is large enough for that."""
    blocks = k // BLOCK_K.value
    if tokens <= 8:
        tiling = DirectTiling(8, strips=1, warps=4 if blocks <= 8 else 8, depth=2, registers=64)
    elif tokens <= 16:
        tiling = DirectTiling(16, strips=2, warps=8, depth=1, registers=80)
    else:
        tiling = DirectTiling(MOST_ROW_MAJOR_TOKENS, strips=2, warps=8, depth=1)
    return tiling._replace(splits=min(triton.cdiv(blocks, tiling.warps * tiling.depth), MOST_CLUSTER_CTAS))


def prefers_rows_alone(n: int, k: int, parts: int) -> bool:
    """Whether a matrix that may have only one copy is better off with its rows than with its blocks."""
    return parts == 1 and (n, k, parts) not in SKINNY_TILINGS and most_row_major_tokens(n, k) > 0


def is_packed_shape(n: int, k: int, parts: int) -> bool:
    return (n, k, parts) in SKINNY_TILINGS or _is_fitted(n, k, parts)


def skinny_tiling(tokens: int, n: int, k: int, parts: int) -> SkinnyTiling | None:
    """Looks up the tiling of one of Muse Spark's matrices. Any other has none."""
    return tiling_for(tokens, SKINNY_TILINGS.get((n, k, parts), {}), None)


@functools.lru_cache(maxsize=4096)
def _best_estimated(product: Product, parts: int, sms: int) -> SkinnyTiling | GemmTiling:
    estimates: list[tuple[float, SkinnyTiling | GemmTiling]] = [*skinny_estimates(product, sms)]
    if parts == 1 and product.tokens > MOST_LIGHT_TOKENS:
        estimates += gemm_estimates(product, sms)
    return min(estimates, key=lambda estimate: estimate[0])[1]


def blocks_tiling(tokens: int, n: int, k: int, parts: int, sms: int) -> SkinnyTiling | GemmTiling:
    """Chooses a tiling for any batch of any matrix that has blocks."""
    product = Product(rounded_up(tokens, 16), n * parts, k)
    return skinny_tiling(tokens, n, k, parts) or _best_estimated(product, parts, sms)


def prefers_blocks(tokens: int, n: int, k: int, parts: int) -> bool:
    """Whether the blocks are quicker than the plain rows, for a matrix that has both."""
    if (n, k, parts) in SKINNY_TILINGS:
        return (tokens <= MOST_PACKED_TOKENS or parts > 1) and skinny_tiling(tokens, n, k, parts) is not None
    return tokens <= MOST_FITTED_TOKENS and _is_fitted(n, k, parts)


def prefetch_bytes(tokens: int, n: int, k: int) -> int:
    """Returns how many bytes of the weights a kernel requests before the previous kernel has finished."""
    return tiling_for(tokens, TUNED_PREFETCH_BYTES.get((n, k), {}), PREFETCH_BYTES)


def epilogue_tiling(tokens: int, n: int, k: int) -> tuple[SkinnyTiling, int]:
    """Returns the tiling and the `prefetch_bytes` of one of Muse Spark's products that has an epilogue."""
    tiling = skinny_tiling(tokens, n, k, parts=1)
    assert tiling
    if ring := tiling_for(tokens, RINGS_AHEAD.get((n, k), {}), None):
        tiling = tiling._replace(**ring._asdict())
    return tiling._replace(splits=min(tiling.splits, MOST_EPILOGUE_SPLITS)), prefetch_bytes(tokens, n, k)


def output_tile(tokens: int, n: int, k: int, parts: int) -> OutputTile | None:
    if tokens not in TILED_BATCHES or not _is_fitted(n, k, parts):
        return None
    whole = (tile for tile in OUTPUT_TILES if n % tile.rows == 0)
    return next((tile for tile in whole if TILED_TOKENS.value // tile.tokens * n // tile.rows in TILED_CTAS), None)


def general_tiling(tokens: int) -> LinearTiling:
    if INTERPRETED:  # whose time goes by the number of steps
        return LinearTiling(rows=256, tokens=16, depth=256, stages=1)
    if tokens <= 64:
        return LinearTiling(rows=64, tokens=max(16, padded(tokens)), depth=128, stages=5)
    return LinearTiling(rows=128, tokens=128, depth=64, stages=4, warps=8)
