"""Where the routes lie once they are sorted by expert.

An expert's rows are cut into as few tiles as hold them, all of nearly the same height: a short tile
would cost a whole pass over the weights for little work. A tile is stored as in `stream.gathered`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.memory import load_global
from muse_kernels.hopper.threads import ballot, from_lane, highest_bit, lane_index, running_sum

ROW_MULTIPLE = gl.constexpr(16)  # of a tile's height; each height has its own code
# Words of the counters: each expert's routes, and then, on lines of their own, the two GEMMs' next tickets.
GATE_UP_TICKET, DOWN_TICKET, GROUPED_COUNTERS = gl.constexpr(32), gl.constexpr(64), gl.constexpr(128)


class Groups(NamedTuple):
    """Of the expert whose id is this lane's."""

    rows: gl.tensor  # with the padding
    first_row: gl.tensor
    tile_height: gl.tensor  # the last tile's may be less
    first_tile: gl.tensor
    all_tiles: gl.tensor  # the same in every lane


class Tile(NamedTuple):
    expert: gl.tensor
    first_row: gl.tensor
    rows: gl.tensor


@gluon.jit
def read_groups(counters: gl.tensor, MOST_ROWS: gl.constexpr) -> Groups:
    routes = load_global(counters + lane_index(), True, (0,))[0]
    rows, tiles = (routes + ROW_MULTIPLE - 1) & -ROW_MULTIPLE, gl.cdiv(routes, MOST_ROWS)
    height = gl.maximum(gl.cdiv(routes, gl.maximum(tiles, 1)) + ROW_MULTIPLE - 1, ROW_MULTIPLE) & -ROW_MULTIPLE
    tiles_so_far = running_sum(tiles)
    return Groups(rows, running_sum(rows) - rows, height, tiles_so_far - tiles, from_lane(tiles_so_far, 31))


@gluon.jit
def _expert_tile(groups: Groups, expert: gl.tensor, index: gl.tensor) -> Tile:
    height = from_lane(groups.tile_height, expert)
    rows = gl.minimum(height, from_lane(groups.rows, expert) - index * height)
    return Tile(expert, from_lane(groups.first_row, expert) + index * height, rows)


@gluon.jit
def numbered_tile(groups: Groups, number: gl.tensor) -> Tile:
    """All lanes ask for the same one."""
    expert = highest_bit(ballot(groups.first_tile <= number))  # an expert without routes shares the next one's number
    return _expert_tile(groups, expert, number - from_lane(groups.first_tile, expert))


@gluon.jit
def tile_of_route(groups: Groups, expert: gl.tensor, rank: gl.tensor) -> tuple[Tile, gl.tensor]:
    """And the route's row in it. Each lane may ask for another route."""
    height = from_lane(groups.tile_height, expert)
    return _expert_tile(groups, expert, rank // height), rank % height
