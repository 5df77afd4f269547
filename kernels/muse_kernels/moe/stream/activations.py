"""The warp that adds a tile's activations to each stage, once other CTAs have made them.

A plain tile's are its routes' rows, of x or of the activation's results. A gathered tile's take one bulk copy.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import (
    PipelineState,
    advance,
    arrive_expect_tx,
    fence_proxy_async_global,
    full_barrier,
    wait_empty,
)
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.copies import cp_async_16, cp_async_bulk, cp_async_mbarrier_arrive
from muse_kernels.hopper.memory import load_global, shared_base
from muse_kernels.hopper.threads import (
    Registers,
    ballot,
    lane_index,
    no_unroll,
    shuffle,
    sync_warp,
)
from muse_kernels.moe.layout import TILE_N, UNIT_K
from muse_kernels.moe.stream.banks import read_schedule
from muse_kernels.moe.stream.masks import tile_tokens
from muse_kernels.moe.stream.plan import (
    FINISHED,
    FINISHED_IN_ALL,
    GATHERED,
    PIECES,
    ROW_PADDING,
    SHORT_ROUTES,
    StreamBuffers,
    StreamPlan,
    tile_rows,
)
from muse_kernels.moe.stream.producers import depart, wait_inputs
from muse_kernels.moe.stream.schedule import Schedule, WorkItem, existing_k_slices
from muse_kernels.moe.stream.work_ring import make_pipelines, wait_work_item

ALL_TILES = gl.constexpr(-1)


@gluon.jit
def _finished_pieces(item: WorkItem, schedule: Schedule, buffers: StreamBuffers, plan: StreamPlan) -> gl.tensor:
    """Returns a bit for each piece of the tile's activations that is in memory, or ALL_TILES once every tile's are."""
    is_piece = lane_index() < PIECES
    counter = gl.where(is_piece, FINISHED + item.tile * PIECES + lane_index(), FINISHED_IN_ALL)
    if plan.is_ragged:
        channels = gl.minimum(plan.piece_channels, plan.inner - lane_index() * plan.piece_channels)
        due = gl.where(is_piece, channels, schedule.tiles * plan.inner) // (TILE_N * plan.inner // plan.up_rows)
    else:
        PIECE_N_TILES: gl.constexpr = plan.up_rows // plan.inner * plan.piece_channels // TILE_N
        due = PIECE_N_TILES * gl.where(is_piece, 1, schedule.tiles * (plan.inner // plan.piece_channels))
    finished = ballot(load_global(buffers.counters + counter, True, (0,), "ld.acquire.gpu.global")[0] == due)
    sync_warp()
    if plan.gathers:
        fence_proxy_async_global()
    return gl.where(finished < 0, ALL_TILES, finished)


@gluon.jit
def _request_rows(
    rows: gl.tensor, source: gl.tensor, offsets: Registers, step: gl.tensor, item: WorkItem, plan: StreamPlan
) -> None:
    """Copies one step of each route's activations. Eight lanes share a route, and `offsets` locate its row.

    Past a row's end its last line is copied again, and meets weights of zero or none.
    """
    last_line = gl.where(item.is_down, plan.inner, plan.hidden) - 64 - step * item.k_slices * UNIT_K
    pitch = 2 * item.k_slices * UNIT_K + ROW_PADDING
    target = rows + (lane_index() >> 3) * pitch + (lane_index() & 7) * 16
    for first in range(0, item.k_slices * UNIT_K, 2 * UNIT_K):
        no_unroll()
        for i in gl.static_range(len(offsets)):
            is_route = 4 * i + (lane_index() >> 3) < item.routes
            row = source + (offsets[i] + first + (lane_index() & 7) * 8)
            for line in gl.static_range(2 * UNIT_K // 64):
                channel = gl.minimum(64 * line, last_line - first) if plan.is_ragged else 64 * line
                cp_async_16(target + 4 * i * pitch + 2 * first + 128 * line, row + channel, is_route)


@gluon.jit
def _gathered_ctas(buffers: StreamBuffers) -> gl.tensor:
    count = shuffle(load_global(buffers.counters + GATHERED, True, (0,), "ld.acquire.gpu.global")[0], 0)
    fence_proxy_async_global()
    return count


@gluon.jit
def _wait_pieces(
    step: gl.tensor, finished: gl.tensor, item: WorkItem, schedule: Schedule, buffers: StreamBuffers, plan: StreamPlan
) -> gl.tensor:
    """Waits until a down item's activations are in memory as far as this step reads them."""
    channels = (step + 1) * item.k_slices * UNIT_K
    if plan.is_ragged:
        channels = gl.minimum(channels, plan.inner)
    pieces = (channels + plan.piece_channels - 1) // plan.piece_channels
    needed = gl.where(item.is_down, (1 << pieces) - 1, 0)
    while finished & needed != needed:
        finished = _finished_pieces(item, schedule, buffers, plan)
    return finished


@gluon.jit
def _request_plain_tile(
    item: WorkItem,
    finished: gl.tensor,
    pipe: PipelineState,
    schedule: Schedule,
    buffers: StreamBuffers,
    plan: StreamPlan,
) -> tuple[gl.tensor, PipelineState]:
    columns = [4 * i + (lane_index() >> 3) for i in indices((plan.plain_routes + 3) // 4)]
    if item.is_down:
        source = buffers.h
        offsets = [(item.first_route + column) * plan.inner for column in columns]
    else:
        tokens = tile_tokens(item.expert, item.first_rank, item.routes, columns, plan)
        source = buffers.x
        offsets = [token * plan.hidden for token in tokens]
    for step in range(item.steps):
        no_unroll()
        finished = _wait_pieces(step, finished, item, schedule, buffers, plan)
        wait_empty(pipe, SLEEPS=True)
        rows = shared_base() + pipe.stage * plan.stage_bytes + plan.activations
        _request_rows(rows, source, offsets, step, item, plan)
        cp_async_mbarrier_arrive(full_barrier(pipe))
        source += item.k_slices * UNIT_K
        pipe = advance(pipe)
    return finished, pipe


@gluon.jit
def _request_gathered_tile(
    item: WorkItem,
    finished: gl.tensor,
    pipe: PipelineState,
    schedule: Schedule,
    buffers: StreamBuffers,
    plan: StreamPlan,
) -> tuple[gl.tensor, PipelineState]:
    source = gl.where(item.is_down, buffers.h, buffers.gathered)
    source += item.first_route * gl.where(item.is_down, plan.inner, plan.padded_hidden)
    values = item.k_slices * UNIT_K * tile_rows(item.routes)
    is_first = lane_index() == 0
    target = shared_base() + gl.where(item.routes > SHORT_ROUTES, plan.tall_activations, plan.activations)
    for step in range(item.steps):
        no_unroll()
        finished = _wait_pieces(step, finished, item, schedule, buffers, plan)
        wait_empty(pipe, SLEEPS=True)
        size = 2 * (existing_k_slices(item, step, plan) * UNIT_K * tile_rows(item.routes))
        arrive_expect_tx(full_barrier(pipe), gl.where(is_first, size, 0), True)
        cp_async_bulk(target + pipe.stage * plan.stage_bytes, source, size, full_barrier(pipe), is_first, False)
        source += values
        pipe = advance(pipe)
    return finished, pipe


@gluon.jit
def produce_activations(buffers: StreamBuffers, plan: StreamPlan) -> None:
    """Copies the activations of each item that is announced. Every lane arrives at each stage's barrier."""
    pipe, work_pipe = make_pipelines(plan)
    schedule = read_schedule(plan)
    wait_inputs(plan)
    item = wait_work_item(work_pipe, plan)
    finished = 0
    gathered = 0
    while item.past_the_end < 0:
        finished = gl.where(finished == ALL_TILES, ALL_TILES, 0)
        if plan.gathers and item.routes > plan.plain_routes:
            while gathered != gl.num_programs(0):
                gathered = _gathered_ctas(buffers)
            finished, pipe = _request_gathered_tile(item, finished, pipe, schedule, buffers, plan)
        else:
            finished, pipe = _request_plain_tile(item, finished, pipe, schedule, buffers, plan)
            if plan.gathers and gathered != gl.num_programs(0):  # while nothing waits for the answer
                gathered = _gathered_ctas(buffers)
        work_pipe = advance(work_pipe)
        item = wait_work_item(work_pipe, plan, SLEEPS=True)
    depart(schedule, buffers)
