"""Two of the three single warps that keep the consumers fed.

Weights and activations have a warp each, because weights depend on nothing and must keep flowing
while activations are awaited. The third warp makes finished work visible to other CTAs, which
takes a fence that would otherwise stall the consumers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import (
    PipelineState,
    advance,
    arrive_expect_tx,
    full_barrier,
    mbarrier_wait,
    release,
    wait_empty,
)
from muse_kernels.hopper.copies import cp_async_bulk
from muse_kernels.hopper.launch import grid_dependency_sync
from muse_kernels.hopper.memory import shared_base, store_global
from muse_kernels.hopper.threads import (
    atomic_inc,
    bar_sync,
    lane_index,
    no_unroll,
    red_release_add,
)
from muse_kernels.moe.layout import BASES_BYTES, HEADER_BYTES, TILE_N, first_unit, stored_header
from muse_kernels.moe.stream.banks import banked_work_item, order_banks, read_schedule
from muse_kernels.moe.stream.plan import (
    CONSUMER_THREADS,
    DEPARTED,
    FINISHED,
    FINISHED_IN_ALL,
    GATHERED,
    GATHERING_BARRIER,
    NEXT_WORK_INDEX,
    PIECES,
    StreamBuffers,
    StreamPlan,
)
from muse_kernels.moe.stream.schedule import (
    Schedule,
    WorkItem,
    existing_k_slices,
    existing_n_tiles,
    item_units,
    order_items,
    work_item,
)
from muse_kernels.moe.stream.work_ring import announce_item, make_pipelines, stored_barrier, wait_work_item


@gluon.jit
def wait_inputs(plan: StreamPlan) -> None:
    """Each warp calls this before it touches anything but the routes' ids and the weights."""
    if plan.are_routes_ready:
        grid_dependency_sync()


@gluon.jit
def _request_weights(item: WorkItem, pipe: PipelineState, buffers: StreamBuffers, plan: StreamPlan) -> PipelineState:
    """Copies an item's weights into the ring, step by step. Each lane copies one N tile."""
    n_tile = lane_index()
    n_tiles = existing_n_tiles(item, plan)
    pitch = item.k_slices * plan.unit_bytes
    fetches = n_tile < n_tiles
    matrix = gl.where(item.is_down, buffers.down.packed, buffers.gate_up.packed)
    first_n_tile = item.expert * gl.where(item.is_down, plan.hidden, plan.up_rows) // TILE_N + item.first_n_tile
    units_bytes = item_units(item.is_down, plan) * plan.unit_bytes if plan.is_ragged else item.steps * pitch
    header = matrix + (first_n_tile + n_tile).to(gl.int64) * (HEADER_BYTES + units_bytes)
    header = stored_header(header, item.is_down, item.expert, item.first_n_tile + n_tile, plan)
    for step in range(item.steps):
        no_unroll()
        stage = shared_base() + pipe.stage * plan.stage_bytes
        full = full_barrier(pipe)
        if step == 1:  # more stages would only delay the previous kernel's last loads
            wait_inputs(plan)
        wait_empty(pipe, SLEEPS=True)
        size = existing_k_slices(item, step, plan) * plan.unit_bytes
        arrive_expect_tx(full, n_tiles * (size + gl.where(step == 0, BASES_BYTES, 0)), n_tile == 0)
        if step == 0:
            cp_async_bulk(stage + n_tile * HEADER_BYTES, header, BASES_BYTES, full, fetches, plan.evict_first)
        units = first_unit(header, item.is_down, plan) + step * pitch
        cp_async_bulk(stage + plan.units + n_tile * pitch, units, size, full, fetches, plan.evict_first)
        pipe = advance(pipe)
    return pipe


@gluon.jit
def produce_weights(buffers: StreamBuffers, plan: StreamPlan) -> None:
    """Takes work indices until they run out. The first past the end is announced too, and ends the other warps."""
    pipe, work_pipe = make_pipelines(plan)
    schedule = read_schedule(plan)
    work_index = gl.program_id(0)
    has_item = True
    order = order_items(schedule, plan.fine_experts, plan) if plan.banks == 1 else order_banks(plan)
    while has_item:
        if plan.banks == 1:
            item = work_item(work_index, schedule, order, 0, plan)
        else:
            item = banked_work_item(work_index, schedule, order, plan)
        work_pipe = announce_item(item, work_pipe, plan)
        has_item = item.past_the_end < 0
        if has_item:
            pipe = _request_weights(item, pipe, buffers, plan)
            wait_inputs(plan)
            work_index = gl.num_programs(0) + atomic_inc(buffers.counters + NEXT_WORK_INDEX, "relaxed")


@gluon.jit
def depart(schedule: Schedule, buffers: StreamBuffers) -> None:
    """Two warps of each CTA call this when they are done with the counters. The last resets them for the next launch.

    That takes a microsecond, so it must not wait for the last item.
    """
    if atomic_inc(buffers.counters + DEPARTED, "acq_rel") == 2 * gl.num_programs(0) - 1:
        for word in range(4 * lane_index(), FINISHED + schedule.tiles * PIECES, 128):
            no_unroll()
            store_global(buffers.counters + word, (0, 0, 0, 0), True)


@gluon.jit
def signal_progress(buffers: StreamBuffers, plan: StreamPlan) -> None:
    """Tells other CTAs which activations are in memory, and frees each item's place in the ring once it is stored."""
    PIECE_ROWS: gl.constexpr = plan.up_rows // plan.inner * plan.piece_channels
    _, work_pipe = make_pipelines(plan)
    schedule = read_schedule(plan)
    wait_inputs(plan)
    if plan.gathers:
        bar_sync(GATHERING_BARRIER, CONSUMER_THREADS + 32)
        red_release_add(buffers.counters + GATHERED, 1, lane_index() == 0)
    item = wait_work_item(work_pipe, plan, SLEEPS=True)
    while not item.is_down:  # the item past the end counts as a down item
        piece_counter = FINISHED + item.tile * PIECES + item.first_n_tile * TILE_N // PIECE_ROWS
        counter = buffers.counters + gl.where(lane_index() == 0, piece_counter, FINISHED_IN_ALL)
        mbarrier_wait(stored_barrier(work_pipe, plan), work_pipe.phase, SLEEPS=True)
        red_release_add(counter, item.n_tiles, lane_index() < 2)
        work_pipe = release(work_pipe)
        item = wait_work_item(work_pipe, plan, SLEEPS=True)
    depart(schedule, buffers)
    while item.past_the_end < 0:
        mbarrier_wait(stored_barrier(work_pipe, plan), work_pipe.phase, SLEEPS=True)
        work_pipe = release(work_pipe)
        item = wait_work_item(work_pipe, plan, SLEEPS=True)
