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
    red_release_add,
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
    grouped_pipeline,
    grouped_stage,
    item_k,
    post_item,
    signal_pipeline,
    signal_word,
    tile_buffer,
)
from muse_kernels.moe.grouped.tiles import (
    BANK_COUNTERS,
    GROUPED_WORK_INDEX,
    STORED_ITEMS,
    Groups,
    counter_of,
    end_row,
    numbered_tile,
    read_groups,
    tallest_first,
)
from muse_kernels.moe.problem import BANK_EXPERTS
from muse_kernels.moe.stream.layout import HEADER_BYTES, TILE_N, UNIT_K


@gluon.jit
def _copy_n_tiles(
    target: gl.tensor,
    source: gl.tensor,
    n_tile_bytes: gl.tensor,
    full: gl.tensor,
    BYTES: gl.constexpr,
    EVICT_FIRST: gl.constexpr,
) -> None:
    for n_tile in gl.static_range(GROUPED_WARPS):
        cp_async_bulk(target + n_tile * BYTES, source + n_tile * n_tile_bytes, BYTES, full, True, EVICT_FIRST)


@gluon.jit
def _request_item(
    item: GroupedItem, rows_before: gl.tensor, pipe: PipelineState, buffers: GroupedBuffers, plan: GroupedPlan
) -> PipelineState:
    is_down, k = item.is_down != 0, item_k(item, plan)
    n_tiles = gl.where(is_down, plan.hidden, 2 * plan.inner) // TILE_N
    n_tile_bytes = HEADER_BYTES + k // UNIT_K * plan.unit_bytes
    headers = gl.where(is_down, buffers.down.packed, buffers.gate_up.packed)
    headers += (item.expert * n_tiles + item.first_n_tile).to(gl.int64) * n_tile_bytes
    tile, step_values = gl.where(is_down, buffers.h, buffers.x) + item.first_row * k, item.rows * UNIT_K
    for step in range(k // UNIT_K):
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
            _copy_n_tiles(stage, units, n_tile_bytes, full, plan.unit_bytes, plan.evict_first)
            if step == 0:
                _copy_n_tiles(stage + plan.headers, headers, n_tile_bytes, full, HEADER_BYTES, False)
            cp_async_bulk(tile_buffer(pipe, item.rows), tile + step * step_values, 2 * step_values, full, True, False)
        sync_warp()
        pipe = advance(pipe)
    return pipe


@gluon.jit
def _wait_swiglu(expert: gl.tensor, groups: Groups, counters: gl.tensor, plan: GroupedPlan) -> None:
    due, stored = shuffle(groups.tiles, expert % BANK_EXPERTS) * (2 * plan.inner // ITEM_N), 0
    counter = counters + STORED_ITEMS + counter_of(expert)
    while stored != due:
        stored = shuffle(load_global(counter, True, (0,), "ld.acquire.gpu.global")[0], 0)
    fence_proxy_async_global()


@gluon.constexpr_function
def _down_items(hidden: int) -> int:
    """Of a tile. The last may overlap the one before, and stores the same values there."""
    return (hidden + ITEM_N.value - 1) // ITEM_N.value


@gluon.jit
def _grouped_item(
    work_index: gl.tensor, bank: gl.tensor, groups: Groups, buffers: GroupedBuffers, plan: GroupedPlan
) -> GroupedItem:
    """Neighbouring work indices share a tile, and an expert's tiles follow one another, so both are reread from L2."""
    UP_ITEMS: gl.constexpr = 2 * plan.inner // ITEM_N  # of a tile
    DOWN_ITEMS: gl.constexpr = _down_items(plan.hidden)
    down_index = work_index - groups.all_tiles * UP_ITEMS
    is_down = down_index >= 0
    tile = numbered_tile(groups, gl.where(is_down, down_index // DOWN_ITEMS, work_index // UP_ITEMS))
    down_n_tile = gl.minimum(down_index % DOWN_ITEMS * GROUPED_WARPS, plan.hidden // TILE_N - GROUPED_WARPS)
    first_n_tile = gl.where(is_down, down_n_tile, work_index % UP_ITEMS * GROUPED_WARPS)
    expert = bank * BANK_EXPERTS + tile.expert
    factor = load_global(gl.where(is_down, buffers.down.factors, buffers.gate_up.factors) + expert, True, (0,))[0]
    return GroupedItem(tile.rows, tile.first_row, first_n_tile, factor, expert, is_down.to(gl.int32))


@gluon.jit
def produce_items(buffers: GroupedBuffers, plan: GroupedPlan) -> None:
    """Even the first work index is drawn, so no CTA ever waits for one that has yet to start."""
    pipe, first_row, rows_before = grouped_pipeline(plan), 0, 0
    for bank in range(plan.banks):
        no_unroll()
        groups = tallest_first(read_groups(buffers.counters, bank, first_row))
        queue, first_row = buffers.counters + bank * BANK_COUNTERS + GROUPED_WORK_INDEX, end_row(groups)
        work_index = atomic_inc(queue, "relaxed")
        while work_index < groups.all_tiles * (2 * plan.inner // ITEM_N + _down_items(plan.hidden)):
            item = _grouped_item(work_index, bank, groups, buffers, plan)
            if item.is_down != 0:
                _wait_swiglu(item.expert, groups, buffers.counters, plan)
            pipe, rows_before = _request_item(item, rows_before, pipe, buffers, plan), item.rows
            work_index = atomic_inc(queue, "relaxed")
    wait_empty(pipe, SLEEPS=True)
    post_item(GroupedItem(0, 0, 0, 0, 0, 0), pipe, plan)
    warp_arrive(full_barrier(pipe))


@gluon.jit
def signal_items(counters: gl.tensor, plan: GroupedPlan) -> None:
    """A release waits for all earlier stores, which would stall the consumers after every item."""
    signals, expert = signal_pipeline(plan), 0
    while expert >= 0:
        wait_full(signals, SLEEPS=True)
        expert = shuffle(load_shared(signal_word(signals, plan), 1)[0], 0)
        red_release_add(counters + STORED_ITEMS + counter_of(expert), 1, (lane_index() == 0) & (expert >= 0))
        signals = release(signals)
