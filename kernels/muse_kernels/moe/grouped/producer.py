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
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.copies import cp_async_16, cp_async_bulk, cp_async_mbarrier_arrive
from muse_kernels.hopper.memory import load_global, load_shared
from muse_kernels.hopper.threads import (
    Registers,
    atomic_inc,
    elect_one,
    lane_index,
    no_unroll,
    opaque,
    pinned,
    red_release_add,
    shuffle,
    sync_warp,
)
from muse_kernels.hopper.wgmma import swizzle_128b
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
from muse_kernels.moe.grouped.tiles import ALL_TILES_AT, GROUPED_WORK_INDEX, MOST_TILE_ROWS, ROUTE_COUNTS, TILE_WORDS
from muse_kernels.moe.layout import (
    HEADER_BYTES,
    LEAD_BYTES,
    TILE_N,
    UNIT_K,
    first_unit,
    lead_n_tiles,
    stored_header,
)


@gluon.jit
def _copy_n_tiles(
    target: gl.tensor,
    source: gl.tensor,
    pitch: gl.tensor,
    skipped: gl.tensor,
    full: gl.tensor,
    BYTES: gl.constexpr,
    EVICT_FIRST: gl.constexpr,
) -> None:
    """Copies `BYTES` of each consumer's N tile. The first `skipped` are of the lead, and get the first real one's."""
    for n_tile in range(opaque(GROUPED_WARPS)):
        no_unroll()  # or all the addresses would be kept in registers
        cp_async_bulk(target + n_tile * BYTES, source, BYTES, full, True, EVICT_FIRST)
        source += gl.where(n_tile < skipped, 0, pitch)


@gluon.jit
def _row_offsets(item: GroupedItem, buffers: GroupedBuffers, plan: GroupedPlan) -> Registers:
    """Finds the tile's rows in x. A lane has the offsets of rows lane, lane + 32 and so on."""
    rows = [32 * i + lane_index() for i in indices(MOST_TILE_ROWS // 32)]
    first = buffers.row_tokens + item.first_row
    routes = gl.where(item.is_down != 0, 0, item.routes)
    return [load_global(first + row, row < routes, (0,))[0] * plan.padded_hidden for row in rows]


@gluon.jit
def _gather_rows(tile: gl.tensor, x: gl.tensor, offsets: Registers, item: GroupedItem) -> None:
    """Copies one step of the tile's routes, which is two blocks of 64 channels. Eight lanes share a route."""
    lane = pinned(lane_index())  # or all that depends on it would be kept in registers
    lane_row = lane >> 3
    x += (lane & 7) * 8
    for i in gl.static_range(len(offsets)):
        for first in range(32 * i, gl.minimum(32 * i + 32, item.routes), 16):
            no_unroll()
            rows = [first + 4 * j + lane_row for j in indices(4)]
            sources = [x + shuffle(offsets[i], row) for row in rows]
            for j in gl.static_range(4):
                target = tile + swizzle_128b(rows[j], lane)
                for half in gl.static_range(2):
                    cp_async_16(target + half * item.rows * 128, sources[j] + 64 * half, rows[j] < item.routes)


@gluon.jit
def _request_item(
    item: GroupedItem, tall_steps: gl.tensor, pipe: PipelineState, buffers: GroupedBuffers, plan: GroupedPlan
) -> PipelineState:
    is_down = item.is_down != 0
    k = item_k(item, plan)
    offsets = _row_offsets(item, buffers, plan)
    n_tiles = gl.where(is_down, plan.hidden, plan.up_rows) // TILE_N
    pitch = HEADER_BYTES + k // UNIT_K * plan.unit_bytes
    headers = gl.where(is_down, buffers.down.packed, buffers.gate_up.packed)
    headers += (item.expert * n_tiles + item.first_n_tile).to(gl.int64) * pitch
    headers = stored_header(headers, is_down, item.expert, item.first_n_tile, plan)
    skipped = gl.to_tensor(0)
    if plan.lead:
        pitch -= gl.where(is_down, LEAD_BYTES, 0)
        skipped = gl.where(is_down | (item.first_n_tile > 0), 0, lead_n_tiles(plan.up_rows, plan.inner))
    h = buffers.h + item.first_row * plan.inner
    h_values = gl.where(is_down, item.rows * UNIT_K, 0)  # in each step
    for step in range(k // UNIT_K):
        no_unroll()
        stage = grouped_stage(pipe, plan)
        full = full_barrier(pipe)
        wait_empty(pipe, SLEEPS=True)
        if (item.rows > SHORT_TILE_ROWS) | (step < tall_steps):
            wait_empty(advance(advance(advance(pipe))), SLEEPS=True)  # the other stage of this buffer
        if elect_one():
            if step == 0:
                post_item(item, pipe, plan)
            weights_bytes = GROUPED_WARPS * (plan.unit_bytes + gl.where(step == 0, HEADER_BYTES, 0))
            arrive_expect_tx(full, weights_bytes + 2 * h_values, True)
            units = first_unit(headers, is_down, plan) + step * plan.unit_bytes
            _copy_n_tiles(stage, units, pitch, skipped, full, plan.unit_bytes, plan.evict_first)
            if step == 0:
                _copy_n_tiles(stage + plan.headers, headers, pitch, skipped, full, HEADER_BYTES, False)
            cp_async_bulk(tile_buffer(pipe, item.rows), h + step * h_values, 2 * h_values, full, is_down, False)
        sync_warp()
        if not is_down:
            _gather_rows(tile_buffer(pipe, item.rows), buffers.x + step * UNIT_K, offsets, item)
        cp_async_mbarrier_arrive(full)
        pipe = advance(pipe)
    return pipe


@gluon.jit
def _stored_items(expert: gl.tensor, counters: gl.tensor, plan: GroupedPlan) -> gl.tensor:
    """Returns the address that counts the expert's gate-and-up items that are in memory."""
    return counters + (ROUTE_COUNTS + plan.experts) + expert


@gluon.jit
def _wait_activations(expert: gl.tensor, tiles: gl.tensor, counters: gl.tensor, plan: GroupedPlan) -> None:
    stored = 0
    counter = _stored_items(expert, counters, plan)
    while stored != tiles * (plan.up_rows // ITEM_N):
        stored = shuffle(load_global(counter, True, (0,), "ld.acquire.gpu.global")[0], 0)
    fence_proxy_async_global()


@gluon.constexpr_function
def _down_draws(hidden: int, passes: int) -> int:
    """Counts the work indices that a tile's down items take."""
    return (hidden + passes * ITEM_N.value - 1) // (passes * ITEM_N.value)


@gluon.jit
def _request_drawn(
    work_index: gl.tensor,
    all_tiles: gl.tensor,
    tall_steps: gl.tensor,
    pipe: PipelineState,
    buffers: GroupedBuffers,
    plan: GroupedPlan,
) -> tuple[PipelineState, gl.tensor]:
    """Requests the items of one work index.

    Neighbouring work indices share a tile, and an expert's tiles follow one another, so both are reread from L2.
    `tall_steps` counts down the steps whose buffers a tall tile may still be using.
    """
    UP_DRAWS: gl.constexpr = plan.up_rows // ITEM_N  # of a tile
    DOWN_DRAWS: gl.constexpr = _down_draws(plan.hidden, plan.down_passes)
    down_index = work_index - all_tiles * UP_DRAWS
    is_down = down_index >= 0
    entry = buffers.tile_table + TILE_WORDS * gl.where(is_down, down_index // DOWN_DRAWS, work_index // UP_DRAWS)
    expert, first_row, sizes, tiles = [shuffle(word, 0) for word in load_global(entry, True, (0, 0, 0, 0))]
    factor = load_global(gl.where(is_down, buffers.down.factors, buffers.gate_up.factors) + expert, True, (0,))[0]
    if is_down:
        _wait_activations(expert, tiles, buffers.counters, plan)

    first = GROUPED_WARPS * gl.where(is_down, down_index % DOWN_DRAWS * plan.down_passes, work_index % UP_DRAWS)
    n_tiles = gl.where(is_down, plan.hidden, plan.up_rows) // TILE_N
    end = gl.minimum(first + GROUPED_WARPS * gl.where(is_down, plan.down_passes, 1), n_tiles)
    for n_tile in range(first, end, GROUPED_WARPS):
        no_unroll()
        # A tile's last down item may overlap the one before, and stores the same values there.
        first_n_tile = gl.minimum(n_tile, n_tiles - GROUPED_WARPS)
        item = GroupedItem(sizes & 0xFF, first_row, first_n_tile, factor, expert, is_down.to(gl.int32), sizes >> 8)
        pipe = _request_item(item, tall_steps, pipe, buffers, plan)
        tall_steps = gl.where(item.rows > SHORT_TILE_ROWS, TILE_BUFFERS, tall_steps - item_k(item, plan) // UNIT_K)
    return pipe, tall_steps


@gluon.jit
def produce_items(buffers: GroupedBuffers, plan: GroupedPlan) -> None:
    """Even the first work index is drawn, so no CTA ever waits for one that has yet to start."""
    pipe = grouped_pipeline(plan)
    queue = buffers.counters + GROUPED_WORK_INDEX
    tall_steps = gl.to_tensor(0)
    all_tiles = load_global(buffers.counters + ALL_TILES_AT, True, (0,))[0]
    work_index = atomic_inc(queue, "relaxed")
    all_tiles = shuffle(all_tiles, 0)
    while work_index < all_tiles * (plan.up_rows // ITEM_N + _down_draws(plan.hidden, plan.down_passes)):
        pipe, tall_steps = _request_drawn(work_index, all_tiles, tall_steps, pipe, buffers, plan)
        work_index = atomic_inc(queue, "relaxed")
    wait_empty(pipe, SLEEPS=True)
    post_item(GroupedItem(0, 0, 0, 0, 0, 0, 0), pipe, plan)
    warp_arrive(full_barrier(pipe))
    cp_async_mbarrier_arrive(full_barrier(pipe))


@gluon.jit
def signal_items(counters: gl.tensor, plan: GroupedPlan) -> None:
    """Counts the stored items for other CTAs. That takes a release, which would stall the consumers after each item."""
    signals = signal_pipeline(plan)
    expert = 0
    while expert >= 0:
        wait_full(signals, SLEEPS=True)
        expert = shuffle(load_shared(signal_word(signals, plan), 1)[0], 0)
        red_release_add(_stored_items(expert, counters, plan), 1, (lane_index() == 0) & (expert >= 0))
        signals = release(signals)
