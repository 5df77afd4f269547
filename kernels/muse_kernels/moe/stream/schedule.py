"""Routing, and the items of work that follow from it.

Every CTA works the routing out for itself, which is quicker than waiting for one that did. Each
expert gets a bit mask of its tokens in shared memory; from those every warp derives the whole
schedule and keeps it in registers, one expert to a lane.

An item is a few N tiles of one matrix for one tile of an expert's routes. Items are numbered by
work indices, all gate-and-up items first, so an item only ever waits for lower work indices.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import PipelineState, wait_full
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_global, load_shared, shared_base, store_shared
from muse_kernels.hopper.threads import (
    Registers,
    asm_volatile,
    ballot,
    bar_sync,
    bfind,
    lane_index,
    opaque,
    popc,
    shuffle,
    sync_warp,
    thread_index,
    warp_prefix_sum,
)
from muse_kernels.moe.stream.layout import TILE_N, UNIT_K
from muse_kernels.moe.stream.plan import (
    CONSUMER_THREADS,
    CONSUMER_WARPS,
    FINE_N_TILES,
    ROUTING_BARRIER,
    TOP_K,
    StreamBuffers,
    StreamPlan,
    tile_rows,
)

PRODUCER_THREADS = gl.constexpr(96)


class Schedule(NamedTuple):
    routes: gl.tensor  # of this lane's expert
    first_route: gl.tensor  # among the routes sorted by expert
    first_tile: gl.tensor
    down_order: gl.tensor  # the first tile's place among the down items
    tiles: gl.tensor  # of all experts
    coarse_tiles: gl.tensor
    items: gl.tensor


class WorkItem(NamedTuple):
    is_down: gl.tensor
    expert: gl.tensor
    tile: gl.tensor
    first_rank: gl.tensor  # among the expert's routes
    first_route: gl.tensor
    routes: gl.tensor
    first_n_tile: gl.tensor
    n_tiles: gl.tensor
    k_slices: gl.tensor  # the units along K in each step
    steps: gl.tensor


@gluon.jit
def load_route_ids(buffers: StreamBuffers, plan: StreamPlan) -> Registers:
    routes = [thread_index() + i * CONSUMER_THREADS for i in indices((plan.mask_words + 1) // 2)]
    return [load_global(buffers.routes.ids + r, r < buffers.tokens * TOP_K, (-1,))[0] for r in routes]


@gluon.jit
def mark_routes(ids: Registers, plan: StreamPlan) -> None:
    gl.static_assert(TOP_K == 1 << 3)
    for i in gl.static_range(len(ids)):
        token = (thread_index() + i * CONSUMER_THREADS) >> 3
        mask = shared_base() + plan.masks + (token >> 5) * 128 + ids[i] * 4
        is_local = (ids[i] >= 0) & (ids[i] < plan.experts)
        asm_volatile("@$3 red.shared.or.b32 [$1], $2;", ",r,r,b", (mask, 1 << (token & 31), is_local))


@gluon.jit
def read_schedule(plan: StreamPlan) -> Schedule:
    """Every warp of the CTA calls this, the consumers after `mark_routes`."""
    bar_sync(ROUTING_BARRIER, CONSUMER_THREADS + PRODUCER_THREADS)
    routes = 0
    for word in gl.static_range(plan.mask_words):
        routes += popc(_token_mask(lane_index(), word, plan))
    sizes = (tile_rows(routes) if plan.gathers else routes) | (routes + plan.tile - 1) // plan.tile << 16
    ends = warp_prefix_sum(sizes)
    first_route, first_tile, tiles = (ends - sizes) & 0xFFFF, (ends - sizes) >> 16, shuffle(ends, 31) >> 16
    down_order, coarse_tiles = first_tile, tiles
    if plan.fine_experts > 0:
        is_light, below = (routes > 0) & (routes <= 8), (1 << lane_index()) - 1
        is_fine = is_light & (popc(ballot(is_light) & ~below) <= plan.fine_experts)
        fine = ballot(is_fine)
        coarse_tiles = tiles - popc(fine)
        down_order = gl.where(is_fine, coarse_tiles + popc(fine & below), first_tile - popc(fine & below))
    items = tiles * (2 * plan.inner // TILE_N // plan.up_n_tiles)
    items += coarse_tiles * (plan.hidden // TILE_N // plan.down_n_tiles)
    items += (tiles - coarse_tiles) * (plan.hidden // TILE_N // FINE_N_TILES)
    return Schedule(routes, first_route, first_tile, down_order, tiles, coarse_tiles, items)


@gluon.jit
def work_item(work_index: gl.tensor, schedule: Schedule, plan: StreamPlan) -> WorkItem:
    UP_N_TILES: gl.constexpr = 2 * plan.inner // TILE_N  # of a matrix
    DOWN_N_TILES: gl.constexpr = plan.hidden // TILE_N
    down_index = work_index - schedule.tiles * (UP_N_TILES // plan.up_n_tiles)
    is_down = down_index >= 0
    n_tiles = gl.where(is_down, plan.down_n_tiles, plan.up_n_tiles)
    k_slices = gl.where(is_down, CONSUMER_WARPS // plan.down_n_tiles, CONSUMER_WARPS // plan.up_n_tiles)
    n_tile = gl.where(is_down, down_index, work_index) * n_tiles  # counted over all tiles
    if plan.fine_experts > 0:
        fine_index = down_index - schedule.coarse_tiles * (DOWN_N_TILES // plan.down_n_tiles)
        n_tile = gl.where(fine_index >= 0, schedule.coarse_tiles * DOWN_N_TILES + fine_index * FINE_N_TILES, n_tile)
        n_tiles = gl.where(fine_index >= 0, FINE_N_TILES, n_tiles)
        k_slices = gl.where(fine_index >= 0, CONSUMER_WARPS // FINE_N_TILES, k_slices)
    order = gl.where(is_down, n_tile.to(gl.uint32) // DOWN_N_TILES, n_tile.to(gl.uint32) // UP_N_TILES).to(gl.int32)
    first_n_tile = n_tile - order * gl.where(is_down, DOWN_N_TILES, UP_N_TILES)

    earlier_tiles = order - gl.where(is_down, schedule.down_order, schedule.first_tile)
    earlier = earlier_tiles * plan.tile
    expert = bfind(ballot((earlier >= 0) & (earlier < schedule.routes)))
    tile, first_rank = shuffle(schedule.first_tile + earlier_tiles, expert), shuffle(earlier, expert)
    first_route = shuffle(schedule.first_route + earlier, expert)
    routes = shuffle(gl.minimum(schedule.routes - earlier, plan.tile), expert)
    steps = opaque(gl.where(is_down, plan.inner, plan.hidden) * n_tiles // (UNIT_K * CONSUMER_WARPS))
    return WorkItem(is_down, expert, tile, first_rank, first_route, routes, first_n_tile, n_tiles, k_slices, steps)


@gluon.jit
def wait_work_index(work_pipe: PipelineState, plan: StreamPlan, SLEEPS: gl.constexpr = False) -> gl.tensor:
    wait_full(work_pipe, SLEEPS)
    return shuffle(load_shared(shared_base() + plan.work_indices + 4 * work_pipe.stage, 1)[0], 0)


@gluon.jit
def _token_mask(expert: gl.tensor, WORD: gl.constexpr, plan: StreamPlan) -> gl.tensor:
    return load_shared(shared_base() + plan.masks + WORD * 128 + expert * 4, 1)[0]


@gluon.jit
def tile_tokens(item: WorkItem, columns: Registers, plan: StreamPlan) -> Registers:
    """The tokens of these routes of the item's tile."""
    tokens, column = shared_base() + plan.tile_tokens, -item.first_rank
    for word in gl.static_range(plan.mask_words):
        mask = _token_mask(item.expert, word, plan)
        own = column + popc(mask & (1 << lane_index()) - 1)
        is_in_tile = (mask >> lane_index() & 1 == 1) & (own >= 0) & (own < item.routes)
        store_shared(tokens + 4 * own, (32 * word + lane_index(),), is_in_tile)
        column += popc(mask)
    sync_warp()
    return [load_shared(tokens + 4 * wanted, 1)[0] for wanted in columns]


@gluon.jit
def rank_in_expert(token: gl.tensor, expert: gl.tensor, plan: StreamPlan) -> gl.tensor:
    """How many earlier tokens the expert has."""
    rank = 0
    for word in gl.static_range(plan.mask_words):
        earlier_tokens = gl.where(word < token >> 5, -1, gl.where(word == token >> 5, (1 << (token & 31)) - 1, 0))
        rank += popc(_token_mask(expert, word, plan) & earlier_tokens)
    return rank
