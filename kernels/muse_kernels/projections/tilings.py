"""From a projection's shape to its tiling, as measured on an H200."""

from muse_kernels.hopper.compile_time import padded
from muse_kernels.projections.general import LinearTiling

# (n, k) -> the most tokens that a tiling serves -> the tiling
LINEAR_TILINGS: dict[tuple[int, int], dict[int, LinearTiling]] = {
    (2304, 8192): {
        8: LinearTiling(rows=9, tokens=8, depth=512, stages=4, warp_splits=4),
        16: LinearTiling(rows=53, tokens=16, depth=256, stages=5, splits=3),
        32: LinearTiling(rows=53, tokens=32, depth=256, stages=4, splits=3),
        128: LinearTiling(rows=128, tokens=64, depth=64, stages=9, splits=2),
        256: LinearTiling(rows=64, tokens=128, depth=128, stages=4),
    },
    (8192, 1024): {
        8: LinearTiling(rows=64, tokens=8, depth=256, stages=3),
        16: LinearTiling(rows=64, tokens=16, depth=128, stages=5),
        32: LinearTiling(rows=64, tokens=32, depth=256, stages=4),
        128: LinearTiling(rows=64, tokens=128, depth=128, stages=4),
        256: LinearTiling(rows=128, tokens=64, depth=64, stages=4),
    },
    (4096, 8192): {
        8: LinearTiling(rows=32, tokens=8, depth=256, stages=5, warp_splits=4),
        16: LinearTiling(rows=64, tokens=16, depth=128, stages=5, splits=2),
        32: LinearTiling(rows=64, tokens=32, depth=128, stages=4, splits=2),
        128: LinearTiling(rows=64, tokens=64, depth=128, stages=6),
        256: LinearTiling(rows=128, tokens=128, depth=64, stages=6, warps=8, splits=2),
    },
    (1024, 4096): {
        8: LinearTiling(rows=8, tokens=8, depth=256, stages=12, warp_splits=4),
    },
    (8192, 4096): {
        16: LinearTiling(rows=64, tokens=16, depth=128, stages=5),
        32: LinearTiling(rows=64, tokens=32, depth=128, stages=4),
        128: LinearTiling(rows=128, tokens=64, depth=128, stages=4),
        256: LinearTiling(rows=128, tokens=128, depth=64, stages=6, warps=8),
    },
    (256, 8192): {
        8: LinearTiling(rows=16, tokens=8, depth=256, stages=9, splits=4, warp_splits=4),
        16: LinearTiling(rows=16, tokens=16, depth=256, stages=9, splits=4, warp_splits=4),
        32: LinearTiling(rows=16, tokens=32, depth=256, stages=8, splits=4, warp_splits=4),
        128: LinearTiling(rows=64, tokens=32, depth=128, stages=9, splits=4),
        256: LinearTiling(rows=64, tokens=32, depth=128, stages=9, splits=2),
    },
}


def linear_tiling(tokens: int, n: int, k: int) -> LinearTiling:
    for most_tokens, tiling in LINEAR_TILINGS.get((n, k), {}).items():
        if tokens <= most_tokens:
            return tiling
    if tokens <= 64:
        return LinearTiling(rows=64, tokens=max(16, padded(tokens)), depth=128, stages=5)
    return LinearTiling(rows=128, tokens=128, depth=64, stages=4, warps=8)
