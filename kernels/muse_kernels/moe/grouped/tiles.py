"""Where the routes lie once they are sorted by expert.

An expert's rows are cut into as few tiles as hold them, all of nearly the same height: a short tile
would cost a whole pass over the weights for little work. A tile is stored as in `stream.gathered`.
"""

import triton
import triton.language as tl

from muse_kernels.hopper.compile_time import padded
from muse_kernels.hopper.launch import grid_dependency_sync

# Each height of a tile has its own code. Given more than eight, ptxas 12.8 waits after every wgmma.
TILE_HEIGHTS = tl.constexpr((8, 16, 24, 32, 48, 64, 96, 128))
MOST_TILE_ROWS = tl.constexpr(128)  # They share one pass over the weights, and a thread has as many sums.
MOST_PADDING_ROWS = 31  # of an expert
PLACED_ROUTES = tl.constexpr(512)  # by one program
# Words of the counters. After these lines come each expert's routes, and then each one's stored items of activations.
GROUPED_WORK_INDEX, ALL_TILES_AT, ROUTE_COUNTS = tl.constexpr(0), tl.constexpr(32), tl.constexpr(64)
# A tile's entry in the table: its expert, its first row, its height and routes in a byte each, and its expert's tiles.
TILE_WORDS = tl.constexpr(4)


@triton.constexpr_function
def counter_words(experts: int) -> int:
    return ROUTE_COUNTS.value + 2 * experts


@triton.jit
def _height_for(routes: tl.tensor) -> tl.tensor:
    """Returns the least of the heights that holds this many routes."""
    height = tl.where(routes > 0, TILE_HEIGHTS[0], 0)
    for i in tl.static_range(1, len(TILE_HEIGHTS)):
        height = tl.where(routes > TILE_HEIGHTS[i - 1], TILE_HEIGHTS[i], height)
    return height


@triton.jit
def _cut_into_tiles(routes: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns an expert's number of tiles, the height of all but the last, and its rows with their padding."""
    tiles = tl.cdiv(routes, MOST_TILE_ROWS)
    height = _height_for(tl.maximum(tl.cdiv(routes, tl.maximum(tiles, 1)), 1))
    before_last = tl.maximum(tiles - 1, 0) * height
    return tiles, height, before_last + _height_for(routes - before_last)


@triton.jit
def _tiles_before(tiles: tl.tensor, height: tl.tensor) -> tl.tensor:
    """Counts the tiles before each expert's. The tallest come first, so that the queue ends with the shortest items."""
    shorter = tl.zeros_like(height)  # how many of the heights are less than this one
    for i in tl.static_range(len(TILE_HEIGHTS)):
        shorter += (height > TILE_HEIGHTS[i]).to(tl.int32)
    is_height = shorter[None, :] == tl.arange(0, len(TILE_HEIGHTS))[:, None]
    by_height = tl.where(is_height, tiles[None, :], 0)
    totals = tl.sum(by_height, 1)
    taller = tl.sum(totals) - tl.cumsum(totals)
    return tl.sum(tl.where(is_height, tl.cumsum(by_height, 1) + taller[:, None], 0), 0) - tiles


@triton.jit(do_not_specialize=["routes"])
def place_routes_kernel(
    ids: tl.tensor,
    rows: tl.tensor,
    counters: tl.tensor,
    row_tokens: tl.tensor,
    tile_table: tl.tensor,
    routes: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    """Turns each local route's rank in `rows` into its sorted row. A tile's first route writes the tile's entry."""
    route = tl.program_id(0) * PLACED_ROUTES + tl.arange(0, PLACED_ROUTES)
    experts = tl.arange(0, padded(EXPERTS))
    grid_dependency_sync()
    rank = tl.load(rows + route, route < routes, -1)
    expert = tl.load(ids + route, route < routes, 0)
    counts = tl.load(counters + ROUTE_COUNTS + experts, experts < EXPERTS, 0)
    all_tiles, all_heights, all_rows = _cut_into_tiles(counts)
    tl.store(counters + ALL_TILES_AT, tl.sum(all_tiles), tl.program_id(0) == 0)

    is_local = rank >= 0
    expert = tl.where(is_local, expert, 0)
    count = tl.gather(counts, expert, 0)
    row = tl.gather(tl.cumsum(all_rows) - all_rows, expert, 0) + rank
    tl.store(rows + route, row, is_local)
    tl.store(row_tokens + row, route // TOP_K, is_local)

    tiles, height, _ = _cut_into_tiles(count)
    entry = tile_table + TILE_WORDS * (tl.gather(_tiles_before(all_tiles, all_heights), expert, 0) + rank // height)
    is_first = is_local & (rank % height == 0)
    tile_routes = tl.minimum(count - rank, height)
    tl.store(entry, expert, is_first)
    tl.store(entry + 1, row, is_first)
    tl.store(entry + 2, _height_for(tile_routes) | tile_routes << 8, is_first)
    tl.store(entry + 3, tiles, is_first)
