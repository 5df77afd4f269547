"""The three single warps that keep the consumers fed.

Weights and activations have a warp each, because weights depend on nothing and must keep flowing
while activations are awaited. The third warp makes finished work visible to other CTAs, which
takes a fence that would otherwise stall the consumers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import (
    BARRIER_BYTES,
    PipelineState,
    advance,
    arrive_expect_tx,
    fence_proxy_async_global,
    full_barrier,
    make_pipeline_state,
    mbarrier_wait,
    release,
    wait_empty,
    warp_arrive,
)
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.copies import cp_async_16, cp_async_bulk, cp_async_mbarrier_arrive
from muse_kernels.hopper.memory import load_global, shared_base, store_global, store_shared
from muse_kernels.hopper.threads import (
    Registers,
    atomic_inc,
    ballot,
    bar_sync,
    lane_index,
    no_unroll,
    red_release_inc,
    shuffle,
    sync_warp,
)
from muse_kernels.moe.stream.layout import HEADER_BYTES, TILE_N, UNIT_K
from muse_kernels.moe.stream.plan import (
    CONSUMER_THREADS,
    DEPARTED,
    FINISHED,
    FINISHED_IN_ALL,
    GATHERED,
    GATHERING_BARRIER,
    NEXT_WORK_INDEX,
    PIECE_CHANNELS,
    PIECES,
    ROW_PADDING,
    WORK_STAGES,
    StreamBuffers,
    StreamPlan,
    tile_rows,
)
from muse_kernels.moe.stream.schedule import Schedule, WorkItem, read_schedule, tile_tokens, wait_work_index, work_item

ALL_TILES = gl.constexpr(-1)


@gluon.jit
def make_pipelines(plan: StreamPlan) -> tuple[PipelineState, PipelineState]:
    """The stages and the work indices."""
    pipe = make_pipeline_state(shared_base() + plan.stage_barriers, plan.stages)
    return pipe, make_pipeline_state(shared_base() + plan.work_barriers, WORK_STAGES)


@gluon.jit
def summed_barrier(work_pipe: PipelineState, plan: StreamPlan) -> gl.tensor:
    return shared_base() + plan.item_barriers + work_pipe.stage * 2 * BARRIER_BYTES


@gluon.jit
def stored_barrier(work_pipe: PipelineState, plan: StreamPlan) -> gl.tensor:
    return summed_barrier(work_pipe, plan) + BARRIER_BYTES


@gluon.jit
def _publish_work_index(work_index: gl.tensor, work_pipe: PipelineState, plan: StreamPlan) -> PipelineState:
    wait_empty(work_pipe)
    store_shared(shared_base() + plan.work_indices + 4 * work_pipe.stage, (work_index,), lane_index() == 0)
    warp_arrive(full_barrier(work_pipe))
    return advance(work_pipe)


@gluon.jit
def _request_weights(item: WorkItem, pipe: PipelineState, buffers: StreamBuffers, plan: StreamPlan) -> PipelineState:
    """A lane for each N tile."""
    n_tile, fetches, size = lane_index(), lane_index() < item.n_tiles, item.k_slices * plan.unit_bytes
    matrix = gl.where(item.is_down, buffers.down.packed, buffers.gate_up.packed)
    first_n_tile = item.expert * gl.where(item.is_down, plan.hidden, 2 * plan.inner) // TILE_N + item.first_n_tile
    header = matrix + (first_n_tile + n_tile).to(gl.int64) * (HEADER_BYTES + item.steps * size)
    for step in range(item.steps):
        no_unroll()
        stage, full = shared_base() + pipe.stage * plan.stage_bytes, full_barrier(pipe)
        wait_empty(pipe, SLEEPS=True)
        arrive_expect_tx(full, item.n_tiles * (size + gl.where(step == 0, HEADER_BYTES, 0)), n_tile == 0)
        if step == 0:
            cp_async_bulk(
                stage + plan.headers + n_tile * HEADER_BYTES, header, HEADER_BYTES, full, fetches, plan.evict_first
            )
        cp_async_bulk(stage + n_tile * size, header + HEADER_BYTES + step * size, size, full, fetches, plan.evict_first)
        pipe = advance(pipe)
    return pipe


@gluon.jit
def produce_weights(buffers: StreamBuffers, plan: StreamPlan) -> None:
    """Takes work indices until they run out. The first past the end is announced too, and ends the other warps."""
    pipe, work_pipe = make_pipelines(plan)
    work_index = gl.program_id(0)
    work_pipe = _publish_work_index(work_index, work_pipe, plan)
    schedule = read_schedule(plan)
    while work_index < schedule.items:
        pipe = _request_weights(work_item(work_index, schedule, plan), pipe, buffers, plan)
        work_index = gl.num_programs(0) + atomic_inc(buffers.counters + NEXT_WORK_INDEX, "relaxed")
        work_pipe = _publish_work_index(work_index, work_pipe, plan)


@gluon.jit
def _finished_pieces(item: WorkItem, schedule: Schedule, buffers: StreamBuffers, plan: StreamPlan) -> gl.tensor:
    """A bit for each piece of the tile's activations that is in memory, or ALL_TILES once every tile's are."""
    PIECE_ITEMS: gl.constexpr = 2 * PIECE_CHANNELS // (TILE_N * plan.up_n_tiles)
    is_piece = lane_index() < PIECES
    counter = gl.where(is_piece, FINISHED + item.tile * PIECES + lane_index(), FINISHED_IN_ALL)
    due = PIECE_ITEMS * gl.where(is_piece, 1, schedule.tiles * (plan.inner // PIECE_CHANNELS))
    finished = ballot(load_global(buffers.counters + counter, True, (0,), "ld.acquire.gpu.global")[0] == due)
    sync_warp()
    if plan.gathers:
        fence_proxy_async_global()
    return gl.where(finished < 0, ALL_TILES, finished)


@gluon.jit
def _request_rows(rows: gl.tensor, source: gl.tensor, offsets: Registers, item: WorkItem) -> None:
    """One step of each route's activations. Eight lanes share a route, and `offsets` are those of its row."""
    pitch = 2 * item.k_slices * UNIT_K + ROW_PADDING
    target = rows + (lane_index() >> 3) * pitch + (lane_index() & 7) * 16
    for first in range(0, item.k_slices * UNIT_K, PIECE_CHANNELS):
        no_unroll()
        for i in gl.static_range(len(offsets)):
            is_route, row = (
                4 * i + (lane_index() >> 3) < item.routes,
                source + (offsets[i] + first + (lane_index() & 7) * 8),
            )
            for line in gl.static_range(PIECE_CHANNELS // 64):
                cp_async_16(target + 4 * i * pitch + 2 * first + 128 * line, row + 64 * line, is_route)


@gluon.jit
def _wait_gathering(buffers: StreamBuffers) -> None:
    gathered = 0
    while gathered != gl.num_programs(0):
        gathered = shuffle(load_global(buffers.counters + GATHERED, True, (0,), "ld.acquire.gpu.global")[0], 0)
    fence_proxy_async_global()


@gluon.jit
def produce_activations(buffers: StreamBuffers, plan: StreamPlan) -> None:
    pipe, work_pipe = make_pipelines(plan)
    schedule = read_schedule(plan)
    work_index, finished = gl.program_id(0), 0
    if plan.gathers and work_index < schedule.items:
        _wait_gathering(buffers)
    while work_index < schedule.items:
        item = work_item(work_index, schedule, plan)
        channels = item.k_slices * UNIT_K  # of a step
        if plan.gathers:
            source = gl.where(item.is_down, buffers.h, buffers.gathered)
            source += item.first_route * gl.where(item.is_down, plan.inner, plan.hidden)
            stride = channels * tile_rows(item.routes)
        else:
            stride, columns = channels, [4 * i + (lane_index() >> 3) for i in indices((plan.tile + 3) // 4)]
            if item.is_down:
                source, offsets = buffers.h, [(item.first_route + column) * plan.inner for column in columns]
            else:
                source, offsets = buffers.x, [token * plan.hidden for token in tile_tokens(item, columns, plan)]
        pieces = channels // PIECE_CHANNELS
        needed, finished = gl.where(item.is_down, (1 << pieces) - 1, 0), gl.where(finished == ALL_TILES, ALL_TILES, 0)
        for _ in range(item.steps):
            no_unroll()
            while finished & needed != needed:
                finished = _finished_pieces(item, schedule, buffers, plan)
            wait_empty(pipe, SLEEPS=True)
            target, full = shared_base() + pipe.stage * plan.stage_bytes + plan.activations, full_barrier(pipe)
            if plan.gathers:
                arrive_expect_tx(full, 2 * stride, lane_index() == 0)
                cp_async_bulk(target, source, 2 * stride, full, lane_index() == 0, False)
            else:
                _request_rows(target, source, offsets, item)
                cp_async_mbarrier_arrive(full)
            source, needed, pipe = source + stride, needed << pieces, advance(pipe)
        work_pipe = advance(work_pipe)
        work_index = wait_work_index(work_pipe, plan, SLEEPS=True)


@gluon.jit
def signal_progress(buffers: StreamBuffers, plan: StreamPlan) -> None:
    """Also, in the last CTA to leave, resets the counters for the next launch."""
    _, work_pipe = make_pipelines(plan)
    schedule = read_schedule(plan)
    if plan.gathers:
        bar_sync(GATHERING_BARRIER, CONSUMER_THREADS + 32)
        red_release_inc(buffers.counters + GATHERED, lane_index() == 0)
    work_index = wait_work_index(work_pipe, plan, SLEEPS=True)
    while work_index < schedule.items:
        item = work_item(work_index, schedule, plan)
        piece = FINISHED + item.tile * PIECES + item.first_n_tile * TILE_N // (2 * PIECE_CHANNELS)
        counter = buffers.counters + gl.where(lane_index() == 0, piece, FINISHED_IN_ALL)
        mbarrier_wait(stored_barrier(work_pipe, plan), work_pipe.phase, SLEEPS=True)
        if ~item.is_down:
            red_release_inc(counter, lane_index() < 2)
        work_pipe = release(work_pipe)
        work_index = wait_work_index(work_pipe, plan, SLEEPS=True)
    if atomic_inc(buffers.counters + DEPARTED, "acq_rel") == gl.num_programs(0) - 1:
        for word in range(4 * lane_index(), FINISHED + schedule.tiles * PIECES, 128):
            no_unroll()
            store_global(buffers.counters + word, (0, 0, 0, 0), True)
