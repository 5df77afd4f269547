"""The two warps beside the consumers: one draws items and fills the ring, and one tells other CTAs what is stored."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import (
    PipelineState,
    advance,
    arrive_expect_tx,
    fence_proxy_async_global,
    full_barrier,
    release,
    wait_empty,
    wait_full,
    warp_arrive,
)
from muse_kernels.hopper.copies import cp_async_bulk
from muse_kernels.hopper.memory import load_global, load_shared
from muse_kernels.hopper.threads import (
    atomic_inc,
    elect_one,
    lane_index,
    no_unroll,
    red_release_inc,
    shuffle,
    sync_warp,
)
from muse_kernels.moe.grouped.plan import (
    GROUPED_WARPS,
    ITEM_N,
    SHORT_TILE_ROWS,
    TILE_BUFFERS,
    GroupedBuffers,
    GroupedItem,
    GroupedPlan,
    grouped_ring,
    grouped_stage,
    item_k,
    post_item,
    signal_ring,
    signal_word,
    tile_buffer,
)
from muse_kernels.moe.grouped.tiles import (
    GROUPED_TICKET,
    STORED_ITEMS,
    Groups,
    numbered_tile,
    read_groups,
    tallest_first,
)
from muse_kernels.moe.stream.layout import BAND_ROWS, HEADER_BYTES, UNIT_DEPTH


@gluon.jit
def _copy_from_bands(
    target: gl.tensor,
    source: gl.tensor,
    band_bytes: gl.tensor,
    full: gl.tensor,
    BYTES: gl.constexpr,
    EVICT_FIRST: gl.constexpr,
) -> None:
    for band in gl.static_range(GROUPED_WARPS):
        cp_async_bulk(target + band * BYTES, source + band * band_bytes, BYTES, full, True, EVICT_FIRST)


@gluon.jit
def _request_item(
    item: GroupedItem, rows_before: gl.tensor, pipe: PipelineState, buffers: GroupedBuffers, plan: GroupedPlan
) -> PipelineState:
    is_down, k = item.is_down != 0, item_k(item, plan)
    bands = gl.where(is_down, plan.hidden, 2 * plan.inner) // BAND_ROWS
    band_bytes = HEADER_BYTES + k // UNIT_DEPTH * plan.unit_bytes
    headers = gl.where(is_down, buffers.down.bands, buffers.gate_up.bands)
    headers += (item.expert * bands + item.first_band).to(gl.int64) * band_bytes
    tile, step_values = gl.where(is_down, buffers.h, buffers.x) + item.first_row * k, item.rows * UNIT_DEPTH
    for step in range(k // UNIT_DEPTH):
        no_unroll()
        stage, full = grouped_stage(pipe, plan), full_barrier(pipe)
        wait_empty(pipe, SLEEPS=True)
        if (item.rows > SHORT_TILE_ROWS) | ((rows_before > SHORT_TILE_ROWS) & (step < TILE_BUFFERS)):
            wait_empty(advance(advance(advance(pipe))), SLEEPS=True)  # the other stage of this buffer
        if elect_one():
            if step == 0:
                post_item(item, pipe, plan)
            weights_bytes = GROUPED_WARPS * (plan.unit_bytes + gl.where(step == 0, HEADER_BYTES, 0))
            arrive_expect_tx(full, weights_bytes + 2 * step_values, True)
            units = headers + (HEADER_BYTES + step * plan.unit_bytes)
            _copy_from_bands(stage, units, band_bytes, full, plan.unit_bytes, plan.evict_first)
            if step == 0:
                _copy_from_bands(stage + plan.headers, headers, band_bytes, full, HEADER_BYTES, False)
            cp_async_bulk(tile_buffer(pipe, item.rows), tile + step * step_values, 2 * step_values, full, True, False)
        sync_warp()
        pipe = advance(pipe)
    return pipe


@gluon.jit
def _await_swiglu(expert: gl.tensor, groups: Groups, counters: gl.tensor, plan: GroupedPlan) -> None:
    due, stored = shuffle(groups.tiles, expert) * (2 * plan.inner // ITEM_N), 0
    while stored != due:
        stored = shuffle(load_global(counters + STORED_ITEMS + expert, True, (0,), "ld.acquire.gpu.global")[0], 0)
    fence_proxy_async_global()


@gluon.jit
def _grouped_item(ticket: gl.tensor, groups: Groups, buffers: GroupedBuffers, plan: GroupedPlan) -> GroupedItem:
    """Neighbouring tickets share a tile, and an expert's tiles follow one another, so both are reread from L2."""
    UP_ITEMS: gl.constexpr = 2 * plan.inner // ITEM_N  # of a tile
    DOWN_ITEMS: gl.constexpr = plan.hidden // ITEM_N
    down_ticket = ticket - groups.all_tiles * UP_ITEMS
    is_down = down_ticket >= 0
    tile = numbered_tile(groups, gl.where(is_down, down_ticket // DOWN_ITEMS, ticket // UP_ITEMS))
    first_band = gl.where(is_down, down_ticket % DOWN_ITEMS, ticket % UP_ITEMS) * GROUPED_WARPS
    factor = load_global(gl.where(is_down, buffers.down.factors, buffers.gate_up.factors) + tile.expert, True, (0,))[0]
    return GroupedItem(tile.rows, tile.first_row, first_band, factor, tile.expert, is_down.to(gl.int32))


@gluon.jit
def produce_items(buffers: GroupedBuffers, plan: GroupedPlan) -> None:
    """Even the first ticket is drawn, so no CTA ever waits for one that has yet to start."""
    pipe, groups = grouped_ring(plan), tallest_first(read_groups(buffers.counters))
    ticket, rows_before = atomic_inc(buffers.counters + GROUPED_TICKET, "relaxed"), 0
    while ticket < groups.all_tiles * ((2 * plan.inner + plan.hidden) // ITEM_N):
        item = _grouped_item(ticket, groups, buffers, plan)
        if item.is_down != 0:
            _await_swiglu(item.expert, groups, buffers.counters, plan)
        pipe, rows_before = _request_item(item, rows_before, pipe, buffers, plan), item.rows
        ticket = atomic_inc(buffers.counters + GROUPED_TICKET, "relaxed")
    wait_empty(pipe, SLEEPS=True)
    post_item(GroupedItem(0, 0, 0, 0, 0, 0), pipe, plan)
    warp_arrive(full_barrier(pipe))


@gluon.jit
def signal_items(counters: gl.tensor, plan: GroupedPlan) -> None:
    """A release waits for all earlier stores, which would stall the consumers after every item."""
    signals, expert = signal_ring(plan), 0
    while expert >= 0:
        wait_full(signals, SLEEPS=True)
        expert = shuffle(load_shared(signal_word(signals, plan), 1)[0], 0)
        red_release_inc(counters + STORED_ITEMS + expert, (lane_index() == 0) & (expert >= 0))
        signals = release(signals)
