"""A stable sort by small keys in one launch, and the tiles of a grouped GEMM over its result.

A program takes a range of keys and reads all the ids twice: once to count those below its range, and once to list its
own. So no program waits for another.
"""

import triton
import triton.language as tl

from muse_kernels.hopper.compile_time import padded
from muse_kernels.pipelines.tiles import tile_range


@triton.jit
def _hits_in_runs(
    ids: tl.tensor, count: tl.tensor, first_edge: tl.tensor, first_key: tl.tensor, KEYS: tl.constexpr, RUN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For each run of edges, a bit for every one that has one of these keys, and how many do."""
    if RUN == 1:
        key = tl.load(ids + first_edge, first_edge < count, -1)
        hits = ((key >= first_key) & (key < first_key + KEYS)).to(tl.int32)
        return hits, hits
    else:
        tl.static_assert(RUN <= 16, "the bits and their count share a word")
        bit = tl.arange(0, RUN)[None, :]
        key = tl.load(ids + first_edge[:, None] + bit, first_edge[:, None] + bit < count, -1)
        both = tl.sum(tl.where((key >= first_key) & (key < first_key + KEYS), 0x10000 + (1 << bit), 0), 1)
        return both & 0xFFFF, both >> 16


@triton.jit
def _lowest_bit(word: tl.tensor) -> tl.tensor:
    """Its index, which is the exponent of its value."""
    return ((word & -word).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def list_edges(
    ids: tl.tensor,
    count: tl.tensor,
    first_key: tl.tensor,
    order: tl.tensor,
    KEYS: tl.constexpr,
    STEP: tl.constexpr,
    RUN: tl.constexpr,
    inverse: tl.tensor = None,
    carried: tl.tensor = None,
    sorted_carried: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor]:
    """Writes the edges of these keys, in their own order, to the part of `order` whose start and end it gives.

    Also their places to `inverse`, and `carried[order]`. Where few edges are its own, it is quicker to count them in
    runs of several.
    """
    below = tl.zeros([STEP], tl.int32)
    for step in range(tl.cdiv(count, STEP)):
        edge = tile_range(step, STEP)
        below += (tl.load(ids + edge, edge < count, first_key) < first_key).to(tl.int32)
    start = tl.sum(below)
    end = start
    for step in range(tl.cdiv(count, STEP)):
        first_edge = tile_range(step, STEP // RUN) * RUN
        hits, counts = _hits_in_runs(ids, count, first_edge, first_key, KEYS, RUN)
        place = end + tl.cumsum(counts, 0) - counts
        for hit in range(tl.max(counts) if RUN > 1 else 1):
            edge, has_edge = first_edge + (_lowest_bit(hits) if RUN > 1 else 0), hit < counts
            tl.store(order + place + hit, edge, has_edge)
            if inverse is not None:
                tl.store(inverse + edge, place + hit, has_edge)
            if carried is not None:
                tl.store(sorted_carried + place + hit, tl.load(carried + edge, has_edge), has_edge)
            hits &= hits - 1
        end += tl.sum(counts)
    return start, end


@triton.jit
def store_offsets(offsets: tl.tensor, key: tl.tensor, end: tl.tensor, all_keys: tl.tensor) -> None:
    tl.store(offsets + key, 0, key == 0)
    tl.store(offsets + key + 1, end, key < all_keys)


@triton.jit
def _listed_hits(
    ids: tl.tensor, listed: tl.tensor, first: tl.tensor, end: tl.tensor, key: tl.tensor, STEP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The next edges, or -1, and `[keys, edges]` with a one where the edge has the key."""
    place = first + tl.arange(0, STEP)
    edge = tl.load(listed + place, place < end, -1)
    return edge, (tl.load(ids + edge, edge >= 0, -1)[None, :] == key[:, None]).to(tl.int32)


@triton.jit
def sort_listed(
    ids: tl.tensor,
    listed: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    key: tl.tensor,
    order: tl.tensor,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Sorts the few edges that this program has just listed. Gives the end of each key's edges in `order`."""
    tl.debug_barrier()
    counts = tl.zeros_like(key)
    for first in range(start, end, STEP):
        counts += tl.sum(_listed_hits(ids, listed, first, end, key, STEP)[1], 1)
    ends = start + tl.cumsum(counts, 0) - counts
    for first in range(start, end, STEP):
        edge, hits = _listed_hits(ids, listed, first, end, key, STEP)
        tl.store(order + tl.sum(hits * (ends[:, None] + tl.cumsum(hits, 1) - 1), 0), edge, edge >= 0)
        ends += tl.sum(hits, 1)
    return ends


def most_group_tiles(edges: int, experts: int, rows: int) -> int:
    return min(edges, (edges + experts * (rows - 1)) // rows)


@triton.jit
def group_span(
    offsets: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The tile's expert, its first place in the sorted order, that expert's end, and how many tiles there are.

    Past the last tile the expert is EXPERTS or more.
    """
    experts = tl.arange(0, padded(EXPERTS))
    starts, ends = (
        tl.load(offsets + experts, experts < EXPERTS, 0),
        tl.load(offsets + experts + 1, experts < EXPERTS, 0),
    )
    tiles = tl.cdiv(ends - starts, ROWS)
    tiles_after = tl.cumsum(tiles, 0)
    expert = tl.sum((tiles_after <= tile).to(tl.int32))
    first = tl.sum(tl.where(experts == expert, starts + (tile - tiles_after + tiles) * ROWS, 0))
    return expert, first, tl.sum(tl.where(experts == expert, ends, 0)), tl.sum(tiles)


@triton.jit
def group_tile(
    offsets: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile's expert, its places in the sorted order, and which of them it has."""
    expert, first, end, _ = group_span(offsets, tile, EXPERTS, ROWS)
    place = first + tl.arange(0, ROWS)
    return expert, place, place < end
