"""The path and the tiles that a model's sizes take. Estimates of time are in microseconds, and fitted on an H200."""

import enum
import math
from typing import NamedTuple

from triton import cdiv

from muse_kernels.hopper.copies import BOX_COLUMNS
from muse_kernels.hopper.launch import H200_SMS, INTERPRETED
from muse_kernels.pipelines.plan import tile_for

MOST_SPLITS = 16
SMALL_WIDTH = 512  # up to which a product has so few steps that its launches count for more than its tiles
PRODUCT_COLUMNS = 128
LINEAR_HEIGHTS = (8, 16, 32, 48, 64, 96, 112, 128, 144, 160, 192, 200, 224, 256)
EXPERT_HEIGHTS = (16, 32, 48, 64, 96, 128, 160)
MOST_STORED_LOGITS = 1 << 26  # in FP32
LEAST_STREAMED_WEIGHTS = 1 << 23


class Tiling(NamedTuple):
    """For a kernel in plain Triton."""

    rows: int
    columns: int
    depth: int = 0
    warps: int = 4
    stages: int = 3
    splits: int = 1

    def grid(self, rows: int, columns: int) -> tuple[int, int, int]:
        return cdiv(rows, self.rows), cdiv(columns, self.columns), self.splits


class ProductTiling(NamedTuple):
    """For `int4_product_kernel`."""

    height: int  # the rows of x in a tile
    depth: int = 128  # of a stage
    splits: int = 1
    is_exact: bool = False  # a scale is not rounded to BF16, which costs a sixth more decoding
    is_boxed: bool = False  # x comes by TMA


class LogitPath(enum.Enum):
    PLAIN = enum.auto()
    PERSISTENT = enum.auto()
    CUBLAS = enum.auto()


def _waves(tiles: int) -> int:
    return cdiv(tiles, H200_SMS)


def _product_depth(height: int) -> int:
    return 256 if height <= 64 else 128


def _product_step_time(height: int) -> float:
    """For 128 of K. The first term is the decoding, and the highest tiles leave room for few stages."""
    return 0.39 + 0.0035 * height + 0.0017 * max(height - 192, 0)


def _int4_linear_time(tiling: ProductTiling, tokens: int, n: int, k: int) -> float:
    tiles = cdiv(tokens, tiling.height) * cdiv(n, PRODUCT_COLUMNS) * tiling.splits
    depth = cdiv(cdiv(k, tiling.depth), tiling.splits) * tiling.depth
    summing = 3.2 + 2.6e-6 * tiling.splits * tokens * n if tiling.splits > 1 else 0
    return _waves(tiles) * (depth / 128 * _product_step_time(tiling.height) + 0.2) + summing


def int4_linear_tiling(tokens: int, n: int, k: int) -> ProductTiling | None:
    """None for the kernels in plain Triton, which need no second launch for a few tokens and a narrow output."""
    if INTERPRETED or k <= SMALL_WIDTH or (tokens <= 16 and n <= 16 * H200_SMS):
        return None
    tilings = [
        ProductTiling(height, _product_depth(height), splits, is_boxed=True)
        for height in LINEAR_HEIGHTS
        for splits in range(1, min(MOST_SPLITS, k // SMALL_WIDTH) + 1)
    ]
    return min(tilings, key=lambda tiling: _int4_linear_time(tiling, tokens, n, k))


def int4_experts_tilings(edges: int, experts: int, width: int) -> tuple[ProductTiling, ProductTiling] | None:
    """For the two products, or None for the kernels in plain Triton."""
    if INTERPRETED or width <= SMALL_WIDTH:
        return None
    busy = edges / experts + 2 * math.sqrt(edges / experts)  # few experts have more edges, if the routes are even
    height = min(EXPERT_HEIGHTS, key=lambda height: math.ceil(busy / height) * _product_step_time(height))
    gate_up = ProductTiling(height, _product_depth(height), is_exact=True)
    return gate_up, ProductTiling(height, is_exact=True, is_boxed=True)


def sorting_run(edges: int, keys: int) -> int:
    """The edges that a thread of the sort counts at once, which pays where few of them have its key."""
    return 16 if edges > 2048 and keys >= 32 else 1


def route_summing_tiling(width: int) -> Tiling:
    return Tiling(1, 1024) if width > 1024 else Tiling(8, tile_for(width, 32, 256))


def fp8_streaming_tiling(tokens: int, n: int, k: int) -> Tiling | None:
    """None where the weight is quantised in a launch of its own."""
    if tokens > 64 or n * k <= LEAST_STREAMED_WEIGHTS:
        return None
    tiling = Tiling(16, 64, 128) if tokens <= 16 else Tiling(64, 64, 64, stages=4)
    return tiling._replace(splits=max(2, min(MOST_SPLITS, 3 * H200_SMS // cdiv(n, tiling.columns))))


def gating_tiling(width: int) -> Tiling:
    return Tiling(16, tile_for(width, 32, 128))


def projecting_tiling(batch: int, steps: int, width: int, outputs: int) -> Tiling | None:
    """None for cuBLAS."""
    if width > SMALL_WIDTH:
        return None
    is_large = batch * cdiv(steps, 64) * cdiv(outputs, 64) > 2 * H200_SMS
    columns = tile_for(outputs, 16, 128 if is_large else 64)
    return Tiling(tile_for(steps, 16, 64), columns, tile_for(width, 32, 64), stages=4)


def sparse_tiling(programs: int, entries: int, dim: int) -> Tiling:
    """The rows are heads, and the depth is in entries."""
    splits = min(cdiv(entries, 64), 32, cdiv(6 * H200_SMS, programs))
    if entries <= 256 or splits == 1:
        return Tiling(16, dim, tile_for(entries, 32, 128 if dim <= 128 else 64), warps=8, stages=1)
    return Tiling(16, dim, 64, stages=1, splits=splits)


def _is_cublas_quicker(persistent: Tiling, rows: int, width: int, vocabulary: int) -> bool:
    """Its tiles waste less of the last wave, but its logits are written and read again."""
    reading = width * vocabulary * 0.47e-6
    fused = max(_waves(math.prod(persistent.grid(rows, vocabulary))) * (0.0115 * width + 2.5), 1.15 * reading)
    return max(rows * width * vocabulary * 2.74e-9, reading) + 3 + rows * vocabulary * 2.2e-6 < fused


def logit_path(rows: int, width: int, vocabulary: int, is_aligned: bool) -> tuple[LogitPath, Tiling]:
    if width <= SMALL_WIDTH or not is_aligned:
        tile = 128 if cdiv(rows, 64) % 2 == 0 else tile_for(rows, 16, 64)
        warps = 8 if tile == 128 or not is_aligned else 4
        return LogitPath.PLAIN, Tiling(tile, 128, 64 if is_aligned else 32, warps)
    if rows <= 16:
        fills_the_sms = vocabulary > 64 * H200_SMS
        return LogitPath.PLAIN, Tiling(16, 64, 128, stages=4) if fills_the_sms else Tiling(16, 32, 256, stages=5)
    persistent = Tiling(128, 256, BOX_COLUMNS, warps=8)
    if rows * vocabulary <= MOST_STORED_LOGITS and _is_cublas_quicker(persistent, rows, width, vocabulary):
        return LogitPath.CUBLAS, Tiling(16, 256, stages=1)
    return LogitPath.PERSISTENT, persistent


def fused_gradient_tiling(rows: int, width: int) -> Tiling | None:
    """None where the slopes are stored, for cuBLAS to multiply."""
    if width > SMALL_WIDTH:
        return None
    tile = tile_for(rows, 16, 64)
    columns = tile_for(width, 32, 512 if tile == 64 else 256)  # every tile of columns works out the slopes again
    return Tiling(tile, columns, 64, warps=8, splits=max(1, H200_SMS // (cdiv(rows, tile) * cdiv(width, columns))))


def slope_tiling(rows: int, tiles: int, words: int) -> Tiling:
    """A program takes its share of the rows in turn, so there must be enough programs to keep memory busy."""
    tile = min(4096 // words, tile_for(rows, 8, 64))
    return Tiling(tile, words, splits=max(cdiv(rows, 256), min(cdiv(rows, tile), cdiv(8 * H200_SMS, tiles))))
