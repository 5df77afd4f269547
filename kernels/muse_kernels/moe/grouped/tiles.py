"""Where the routes lie once they are sorted by expert.

An expert's rows are cut into as few tiles as hold them, all of nearly the same height: a short tile
would cost a whole pass over the weights for little work. A tile is stored as in `stream.gathered`.
"""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.memory import load_global
from muse_kernels.hopper.threads import (
    ballot,
    bfind,
    lane_index,
    no_unroll,
    opaque,
    shuffle,
    warp_prefix_sum,
)
from muse_kernels.moe.problem import BANK_EXPERTS

# Each height of a tile has its own code. Given more than eight, ptxas 12.8 waits after every wgmma.
TILE_HEIGHTS = gl.constexpr((8, 16, 24, 32, 48, 64, 96, 128))
MOST_TILE_ROWS = gl.constexpr(128)  # that share one pass over the weights; a thread has as many sums
MOST_PADDING_ROWS = 31  # of an expert
# Words of a bank's counters, on lines of their own: its experts' routes, their stored items of SwiGLU, and its queue.
STORED_ITEMS, GROUPED_WORK_INDEX, BANK_COUNTERS = gl.constexpr(32), gl.constexpr(64), gl.constexpr(128)


class Groups(NamedTuple):
    """Of this lane's expert in a bank. The banks' rows follow one another."""

    rows: gl.tensor  # with the padding
    first_row: gl.tensor
    tile_height: gl.tensor  # the last tile's may be less
    first_tile: gl.tensor
    tiles: gl.tensor
    all_tiles: gl.tensor  # the same in every lane


class Tile(NamedTuple):
    expert: gl.tensor  # within its bank
    first_row: gl.tensor
    rows: gl.tensor


@triton.jit
def counter_of(expert: gl.tensor) -> gl.tensor:
    """The word that counts its routes."""
    return expert // BANK_EXPERTS * BANK_COUNTERS + expert % BANK_EXPERTS


@gluon.jit
def _height_for(routes: gl.tensor) -> gl.tensor:
    """The least of the heights that holds them."""
    height = gl.where(routes > 0, TILE_HEIGHTS[0], 0)
    for i in gl.static_range(1, len(TILE_HEIGHTS)):
        height = gl.where(routes > TILE_HEIGHTS[i - 1], TILE_HEIGHTS[i], height)
    return height


@gluon.jit
def read_groups(counters: gl.tensor, bank: gl.tensor, first_row: gl.tensor) -> Groups:
    routes = load_global(counters + bank * BANK_COUNTERS + lane_index(), True, (0,))[0]
    tiles = gl.cdiv(routes, MOST_TILE_ROWS)
    height = _height_for(gl.maximum(gl.cdiv(routes, gl.maximum(tiles, 1)), 1))
    before_last = gl.maximum(tiles - 1, 0) * height
    rows = before_last + _height_for(routes - before_last)
    tiles_so_far = warp_prefix_sum(tiles)
    first_row += warp_prefix_sum(rows) - rows
    return Groups(rows, first_row, height, tiles_so_far - tiles, tiles, shuffle(tiles_so_far, 31))


@gluon.jit
def end_row(groups: Groups) -> gl.tensor:
    return shuffle(groups.first_row + groups.rows, 31)


@gluon.jit
def tallest_first(groups: Groups) -> Groups:
    """Numbers the tiles so that the queue ends with the shortest items."""
    key, first_tile = groups.tile_height * 32 + lane_index(), 0
    for other in range(opaque(32)):
        no_unroll()
        first_tile += gl.where(shuffle(key, other) > key, shuffle(groups.tiles, other), 0)
    return Groups(groups.rows, groups.first_row, groups.tile_height, first_tile, groups.tiles, groups.all_tiles)


@gluon.jit
def _expert_tile(groups: Groups, expert: gl.tensor, index: gl.tensor) -> Tile:
    height = shuffle(groups.tile_height, expert)
    rows = gl.minimum(height, shuffle(groups.rows, expert) - index * height)
    return Tile(expert, shuffle(groups.first_row, expert) + index * height, rows)


@gluon.jit
def numbered_tile(groups: Groups, number: gl.tensor) -> Tile:
    """All lanes ask for the same one."""
    expert = bfind(ballot((groups.first_tile <= number) & (number < groups.first_tile + groups.tiles)))
    return _expert_tile(groups, expert, number - shuffle(groups.first_tile, expert))


@gluon.jit
def tile_of_route(groups: Groups, expert: gl.tensor, rank: gl.tensor) -> tuple[Tile, gl.tensor]:
    """And the route's row in it. Each lane may ask for another route."""
    height = shuffle(groups.tile_height, expert)
    return _expert_tile(groups, expert, rank // height), rank % height
