"""From a projection's shape to the way it is computed, as measured on an H200."""

from muse_kernels.hopper.compile_time import padded
from muse_kernels.projections.general import LinearTiling
from muse_kernels.projections.skinny import SkinnyTiling

CUBLAS = None  # where the library's kernel is the quickest that we have

# (n, k, parts) -> the most tokens that a tiling serves -> the tiling
LINEAR_TILINGS: dict[tuple[int, int, int], dict[int, SkinnyTiling | LinearTiling | None]] = {
    (2304, 8192, 1): {
        8: SkinnyTiling(2, 16, 3),
        32: SkinnyTiling(3, 8, 3, 2),
        128: LinearTiling(128, 64, 64, 8, 4, 3),
        256: CUBLAS,
    },
    (8192, 1024, 1): {
        1: SkinnyTiling(2, 16, 1),
        8: SkinnyTiling(2, 8, 2, bulk=True),
        16: LinearTiling(64, 16, 128, 5),
        32: LinearTiling(64, 32, 128, 5),
        256: CUBLAS,
    },
    (4096, 8192, 1): {
        8: SkinnyTiling(2, 16, 2),
        16: SkinnyTiling(2, 16, 2, bulk=True),
        32: SkinnyTiling(4, 8, 2, 2),
        128: LinearTiling(128, 64, 64, 8, 4, 2),
        256: LinearTiling(128, 128, 64, 6, 8, 2),
    },
    (1024, 4096, 1): {8: SkinnyTiling(1, 16, 4)},
    (8192, 4096, 1): {32: SkinnyTiling(4, 8, 2, bulk=True), 256: CUBLAS},
    (256, 8192, 2): {
        8: SkinnyTiling(1, 16, 4, 2),
        16: SkinnyTiling(2, 8, 4, 4),
        32: SkinnyTiling(2, 8, 3, 4),
        128: LinearTiling(64, 32, 128, 9, 4, 4),
        256: LinearTiling(128, 64, 64, 9, 4, 8),
    },
}


def general_tiling(tokens: int) -> LinearTiling:
    if tokens <= 64:
        return LinearTiling(rows=64, tokens=max(16, padded(tokens)), depth=128, stages=5)
    return LinearTiling(rows=128, tokens=128, depth=64, stages=4, warps=8)


def linear_tiling(tokens: int, n: int, k: int, parts: int) -> SkinnyTiling | LinearTiling | None:
    measured = LINEAR_TILINGS.get((n, k, parts), {})
    return next((tiling for most, tiling in measured.items() if tokens <= most), general_tiling(tokens))
