"""A stable sort by small keys in one launch, and the tiles of a grouped GEMM over its result.

A program takes a few keys and reads all the ids twice: once to count those below its keys, and once to rank its own.
So no program waits for another.
"""

import triton
import triton.language as tl

from muse_kernels.hopper.compile_time import padded
from muse_kernels.pipelines.tiles import tile_range


@triton.jit
def group_by_key(
    ids: tl.tensor,
    count: tl.tensor,
    first_key: tl.tensor,
    offsets: tl.tensor,
    order: tl.tensor,
    all_keys: tl.tensor,
    KEYS: tl.constexpr,
    STEP: tl.constexpr,
    inverse: tl.tensor = None,
    carried: tl.tensor = None,
    sorted_carried: tl.tensor = None,
) -> tl.tensor:
    """Writes these keys' parts of `offsets` and `order`, and of `inverse` and `carried[order]`. Gives their counts."""
    key = first_key + tl.arange(0, KEYS)
    below = tl.zeros([STEP], tl.int32)
    for step in range(tl.cdiv(count, STEP)):
        edge = tile_range(step, STEP)
        below += (tl.load(ids + edge, edge < count, all_keys) < first_key).to(tl.int32)
    counts = tl.zeros([KEYS], tl.int32)
    if KEYS > 1:
        for step in range(tl.cdiv(count, STEP)):
            edge = tile_range(step, STEP)
            counts += tl.sum((tl.load(ids + edge, edge < count, -1)[None, :] == key[:, None]).to(tl.int32), 1)
    starts = tl.sum(below) + tl.cumsum(counts, 0) - counts

    ends = starts
    for step in range(tl.cdiv(count, STEP)):
        edge = tile_range(step, STEP)
        own = tl.load(ids + edge, edge < count, -1)
        hits = (own[None, :] == key[:, None]).to(tl.int32)
        place = tl.sum(hits * (ends[:, None] + tl.cumsum(hits, 1) - 1), 0)
        is_own = (own >= first_key) & (own < first_key + KEYS)
        tl.store(order + place, edge, is_own)
        if inverse is not None:
            tl.store(inverse + edge, place, is_own)
            tl.store(sorted_carried + place, tl.load(carried + edge, is_own), is_own)
        ends += tl.sum(hits, 1)
    tl.store(offsets + key, starts, key == 0)
    tl.store(offsets + key + 1, ends, key < all_keys)
    return ends - starts


def most_group_tiles(edges: int, experts: int, rows: int) -> int:
    return min(edges, (edges + experts * (rows - 1)) // rows)


@triton.jit
def group_tile(
    offsets: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile's expert, its places in the sorted order, and which of them it has. Past the last, EXPERTS or more."""
    experts = tl.arange(0, padded(EXPERTS))
    starts, ends = (
        tl.load(offsets + experts, experts < EXPERTS, 0),
        tl.load(offsets + experts + 1, experts < EXPERTS, 0),
    )
    tiles = tl.cdiv(ends - starts, ROWS)
    tiles_after = tl.cumsum(tiles, 0)
    expert = tl.sum((tiles_after <= tile).to(tl.int32))
    first = tl.sum(tl.where(experts == expert, starts + (tile - tiles_after + tiles) * ROWS, 0))
    place = first + tl.arange(0, ROWS)
    return expert, place, place < tl.sum(tl.where(experts == expert, ends, 0))
