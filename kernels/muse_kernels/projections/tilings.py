"""From a projection's shape to its tiling, as measured on an H200."""

import triton

from muse_kernels.projections.general import LinearTiling

# (n, k) -> the most tokens that a tiling serves -> the tiling
LINEAR_TILINGS: dict[tuple[int, int], dict[int, LinearTiling]] = {}


def linear_tiling(tokens: int, n: int, k: int) -> LinearTiling:
    for most_tokens, tiling in LINEAR_TILINGS.get((n, k), {}).items():
        if tokens <= most_tokens:
            return tiling
    if tokens <= 64:
        return LinearTiling(rows=64, tokens=max(16, triton.next_power_of_2(tokens)), depth=128, stages=5)
    return LinearTiling(rows=128, tokens=128, depth=64, stages=4, warps=8)
