"""The items of work, derived from the masks and kept in registers, one expert to a lane.

An item is a few N tiles of one matrix for one tile of an expert's routes. CTAs draw them by work index, all
gate-and-up items first, so an item only ever waits for lower work indices. Where tiles are gathered, the items are:

    gate and up:  lead experts | tall, short, light
    down:         tall, short, light | fine experts

Gathered tiles are bound by arithmetic and light ones by memory. So the ranges of all three kinds are drawn from both
ends, which keeps both busy, and starts the longest items early.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.threads import (
    ballot,
    bfind,
    lanes_below,
    opaque,
    popc,
    shuffle,
    warp_prefix_sum,
)
from muse_kernels.moe.layout import TILE_N, UNIT_K
from muse_kernels.moe.stream.plan import (
    CONSUMER_WARPS,
    GATHERED_N_TILES,
    LIGHT_ROUTES,
    SHORT_ROUTES,
    StreamPlan,
    tile_rows,
)

FRONT_EVERY = gl.constexpr(3)  # One in this many items is drawn from the front of its range.


class ItemOrder(NamedTuple):
    first_up: gl.tensor  # the first gate-and-up item of this lane's expert
    first_down: gl.tensor  # counted from the first of all down items
    down_n_tiles: gl.tensor  # in each of that expert's down items
    # The remaining fields count over all experts.
    lead_items: gl.tensor
    up_items: gl.tensor  # with the lead items
    coarse_items: gl.tensor  # the down items that are not fine
    items: gl.tensor


class Schedule(NamedTuple):
    routes: gl.tensor  # of this lane's expert
    first_route: gl.tensor  # among the routes sorted by expert
    first_tile: gl.tensor
    tiles: gl.tensor  # of all experts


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
    past_the_end: gl.tensor  # its work index less the number of items. The other fields hold only if it is negative.


@gluon.constexpr_function
def _items_for(n_tiles: int, item_n_tiles: int) -> int:
    return (n_tiles + item_n_tiles - 1) // item_n_tiles


@gluon.jit
def _tall_first(tiles: gl.tensor, is_tall: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Puts the tall experts' tiles first. Returns how many tiles come before this lane's, and how many there are."""
    counts = gl.where(is_tall, tiles, tiles << 16)  # one prefix sum counts both kinds, each in a half of the word
    ends = warp_prefix_sum(counts)
    starts = ends - counts
    totals = shuffle(ends, 31)
    tiles_before = gl.where(is_tall, starts & 0xFFFF, (totals & 0xFFFF) + (starts >> 16))
    return tiles_before, (totals & 0xFFFF) + (totals >> 16)


@gluon.jit
def order_items(schedule: Schedule, fine_experts: gl.tensor, plan: StreamPlan) -> ItemOrder:
    UP_N_TILES: gl.constexpr = plan.up_rows // TILE_N  # of a matrix
    DOWN_N_TILES: gl.constexpr = plan.hidden // TILE_N
    UP_ITEMS: gl.constexpr = UP_N_TILES // plan.up_n_tiles  # of a plain tile
    DOWN_ITEMS: gl.constexpr = _items_for(DOWN_N_TILES, plan.down_n_tiles)
    FINE_ITEMS: gl.constexpr = _items_for(DOWN_N_TILES, plan.fine_n_tiles)
    GATHERED_DOWN_ITEMS: gl.constexpr = _items_for(DOWN_N_TILES, GATHERED_N_TILES)
    routes = schedule.routes
    first_tile = schedule.first_tile
    tiles = schedule.tiles
    is_light = (routes > 0) & (routes <= LIGHT_ROUTES)
    if plan.fine_experts > 0:
        light = ballot(is_light)
        is_fine = is_light & (popc(light) - lanes_below(light) <= fine_experts)
        fine = ballot(is_fine)

    if plan.gathers:
        gl.static_assert(plan.fine_experts > 0, "gathered items are too long to end on")
        gathered_before, gathered = _tall_first(
            gl.where(is_light, 0, gl.cdiv(routes, plan.tile)), routes > SHORT_ROUTES
        )
        gathered_before = gl.where(is_light, gathered, gathered_before)
        leads = gl.minimum(popc(light), plan.lead_experts)
        is_lead = is_light & (lanes_below(light) < plan.lead_experts)
        first_up = gl.where(is_lead, 0, gathered_before * (UP_N_TILES // GATHERED_N_TILES))
        first_up += gl.where(is_light, lanes_below(light), leads) * UP_ITEMS
        up_items = gathered * (UP_N_TILES // GATHERED_N_TILES) + popc(light) * UP_ITEMS
        first_down = gathered_before * GATHERED_DOWN_ITEMS
        first_down += gl.where(is_light, lanes_below(light), 0) * DOWN_ITEMS
        coarse_items = gathered * GATHERED_DOWN_ITEMS + popc(light & ~fine) * DOWN_ITEMS
        down_n_tiles = gl.where(is_light, plan.down_n_tiles, GATHERED_N_TILES)
    else:
        leads = 0
        first_up = first_tile * UP_ITEMS
        up_items = tiles * UP_ITEMS
        first_down = first_tile * DOWN_ITEMS
        coarse_items = tiles * DOWN_ITEMS
        down_n_tiles = plan.down_n_tiles
        if plan.fine_experts > 0:
            first_down -= lanes_below(fine) * DOWN_ITEMS
            coarse_items -= popc(fine) * DOWN_ITEMS

    fine_items = 0
    if plan.fine_experts > 0:
        first_down = gl.where(is_fine, coarse_items + lanes_below(fine) * FINE_ITEMS, first_down)
        down_n_tiles = gl.where(is_fine, plan.fine_n_tiles, down_n_tiles)
        fine_items = popc(fine) * FINE_ITEMS
    return ItemOrder(
        first_up=first_up,
        first_down=first_down,
        down_n_tiles=down_n_tiles,
        lead_items=leads * UP_ITEMS,
        up_items=up_items,
        coarse_items=coarse_items,
        items=up_items + coarse_items + fine_items,
    )


@gluon.jit
def packed_sizes(routes: gl.tensor, plan: StreamPlan) -> gl.tensor:
    """Packs an expert's number of rows into the low half of a word, and its number of tiles into the high half."""
    tiles = (routes + plan.tile - 1) // plan.tile
    return (tile_rows(routes) if plan.gathers else routes) | tiles << 16


@gluon.jit
def lay_end_to_end(routes: gl.tensor, sizes: gl.tensor) -> Schedule:
    ends = warp_prefix_sum(sizes)
    first_route = (ends - sizes) & 0xFFFF
    first_tile = (ends - sizes) >> 16
    tiles = shuffle(ends, 31) >> 16
    return Schedule(routes, first_route, first_tile, tiles)


@gluon.jit
def schedule_experts(routes: gl.tensor, plan: StreamPlan) -> Schedule:
    return lay_end_to_end(routes, packed_sizes(routes, plan))


@gluon.jit
def _from_both_ends(index: gl.tensor, first: gl.tensor, end: gl.tensor) -> gl.tensor:
    """Permutes the indices from `first` to `end`, so that they are drawn from both ends. Other indices stay."""
    drawn = index - first
    from_front = (drawn + FRONT_EVERY - 1) // FRONT_EVERY
    mixed = gl.where(drawn % FRONT_EVERY == 0, first + from_front, end - 1 - (drawn - from_front))
    return gl.where((index >= first) & (index < end), mixed, index)


@gluon.jit
def item_units(is_down: gl.tensor, plan: StreamPlan) -> gl.tensor:
    """Counts the units along K in each of an item's N tiles."""
    return gl.where(is_down, plan.inner, plan.padded_hidden) // UNIT_K


@gluon.jit
def existing_n_tiles(item: WorkItem, plan: StreamPlan) -> gl.tensor:
    """Counts the item's N tiles that do not lie past the end of its matrix."""
    n_tiles = item.n_tiles
    if plan.is_ragged:
        n_tiles = gl.where(item.is_down, gl.minimum(n_tiles, plan.hidden // TILE_N - item.first_n_tile), n_tiles)
    return n_tiles


@gluon.jit
def existing_k_slices(item: WorkItem, step: gl.tensor, plan: StreamPlan) -> gl.tensor:
    """Counts the K slices in that step of the item that do not lie past the end of its matrix."""
    k_slices = item.k_slices
    if plan.is_ragged:
        k_slices = gl.minimum(k_slices, item_units(item.is_down, plan) - step * k_slices)
    return k_slices


@gluon.jit
def work_item(
    work_index: gl.tensor, schedule: Schedule, order: ItemOrder, first_expert: gl.tensor, plan: StreamPlan
) -> WorkItem:
    """Works out the item of a work index. Each lane tries its expert, and the lane that has the item shares it."""
    UP_N_TILES: gl.constexpr = plan.up_rows // TILE_N
    WIDEST: gl.constexpr = GATHERED_N_TILES if plan.gathers else plan.down_n_tiles  # of any down item
    DOWN_N_TILES: gl.constexpr = _items_for(plan.hidden // TILE_N, WIDEST) * WIDEST  # or fewer
    is_down = work_index >= order.up_items
    up_n_tiles = plan.up_n_tiles
    index = gl.where(is_down, work_index - order.up_items, work_index)
    if plan.gathers:
        first = gl.where(is_down, 0, order.lead_items)
        end = gl.where(is_down, order.coarse_items, order.up_items)
        index = _from_both_ends(index, first, end)
        up_n_tiles = gl.where(schedule.routes > LIGHT_ROUTES, GATHERED_N_TILES, up_n_tiles)
    n_tiles = gl.where(is_down, order.down_n_tiles, up_n_tiles)
    n_tile = (index - gl.where(is_down, order.first_down, order.first_up)) * n_tiles
    unsigned = n_tile.to(gl.uint32)  # counted over all the expert's tiles
    earlier_tiles = gl.where(is_down, unsigned // DOWN_N_TILES, unsigned // UP_N_TILES).to(gl.int32)
    earlier_routes = earlier_tiles * plan.tile
    has_item = (n_tile >= 0) & (earlier_routes < schedule.routes)
    n_tile -= earlier_tiles * gl.where(is_down, DOWN_N_TILES, UP_N_TILES)
    if plan.is_ragged:
        has_item &= ~is_down | (n_tile < plan.hidden // TILE_N)
    expert = bfind(ballot(has_item))

    first_n_tile = shuffle(n_tile, expert)
    tile = shuffle(schedule.first_tile + earlier_tiles, expert)
    first_rank = shuffle(earlier_routes, expert)
    first_route = shuffle(schedule.first_route + earlier_routes, expert)
    routes = shuffle(gl.minimum(schedule.routes - earlier_routes, plan.tile), expert)
    if plan.fine_experts > 0:
        n_tiles = shuffle(n_tiles, expert)
    k_slices = CONSUMER_WARPS >> bfind(n_tiles)
    if plan.tile > SHORT_ROUTES:
        k_slices = gl.where(routes > SHORT_ROUTES, 1, k_slices)
    steps = opaque(item_units(is_down, plan) + (k_slices - 1 if plan.is_ragged else 0) >> bfind(k_slices))
    return WorkItem(
        is_down=is_down,
        expert=first_expert + expert,
        tile=tile,
        first_rank=first_rank,
        first_route=first_route,
        routes=routes,
        first_n_tile=first_n_tile,
        n_tiles=n_tiles,
        k_slices=k_slices,
        steps=steps,
        past_the_end=work_index - order.items,
    )
