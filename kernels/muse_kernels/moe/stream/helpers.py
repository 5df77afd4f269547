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
from muse_kernels.moe.stream.layout import BAND_ROWS, HEADER_BYTES, UNIT_DEPTH
from muse_kernels.moe.stream.plan import (
    CONSUMERS,
    DEPARTED,
    FINISHED,
    FINISHED_IN_ALL,
    GATHERED,
    GATHERING_BARRIER,
    NEXT_TICKET,
    PIECE_CHANNELS,
    PIECES,
    ROW_PADDING,
    TICKET_SLOTS,
    StreamBuffers,
    StreamPlan,
    tile_rows,
)
from muse_kernels.moe.stream.schedule import Item, Schedule, await_ticket, item_for, read_schedule, tile_tokens

ALL_TILES = gl.constexpr(-1)


@gluon.jit
def start_rings(plan: StreamPlan) -> tuple[PipelineState, PipelineState]:
    """The stages and the tickets."""
    stages = make_pipeline_state(shared_base() + plan.stage_ring, plan.stages)
    return stages, make_pipeline_state(shared_base() + plan.ticket_ring, TICKET_SLOTS)


@gluon.jit
def summed_barrier(tickets: PipelineState, plan: StreamPlan) -> gl.tensor:
    return shared_base() + plan.item_barriers + tickets.stage * 2 * BARRIER_BYTES


@gluon.jit
def stored_barrier(tickets: PipelineState, plan: StreamPlan) -> gl.tensor:
    return summed_barrier(tickets, plan) + BARRIER_BYTES


@gluon.jit
def _announce(ticket: gl.tensor, tickets: PipelineState, plan: StreamPlan) -> PipelineState:
    wait_empty(tickets)
    store_shared(shared_base() + plan.tickets + 4 * tickets.stage, (ticket,), lane_index() == 0)
    warp_arrive(full_barrier(tickets))
    return advance(tickets)


@gluon.jit
def _request_weights(item: Item, stages: PipelineState, buffers: StreamBuffers, plan: StreamPlan) -> PipelineState:
    """A lane for each band."""
    band, fetches, size = lane_index(), lane_index() < item.bands, item.k_parts * plan.unit_bytes
    matrix = gl.where(item.is_down, buffers.down.bands, buffers.gate_up.bands)
    first_band = item.expert * gl.where(item.is_down, plan.hidden, 2 * plan.inner) // BAND_ROWS + item.first_band
    header = matrix + (first_band + band).to(gl.int64) * (HEADER_BYTES + item.steps * size)
    for step in range(item.steps):
        no_unroll()
        stage, full = shared_base() + stages.stage * plan.stage_bytes, full_barrier(stages)
        wait_empty(stages, SLEEPS=True)
        arrive_expect_tx(full, item.bands * (size + gl.where(step == 0, HEADER_BYTES, 0)), band == 0)
        if step == 0:
            cp_async_bulk(
                stage + plan.headers + band * HEADER_BYTES, header, HEADER_BYTES, full, fetches, plan.evict_first
            )
        cp_async_bulk(stage + band * size, header + HEADER_BYTES + step * size, size, full, fetches, plan.evict_first)
        stages = advance(stages)
    return stages


@gluon.jit
def fetch_weights(buffers: StreamBuffers, plan: StreamPlan) -> None:
    """Takes tickets until they run out. The first past the end is announced too, and ends the other warps."""
    stages, tickets = start_rings(plan)
    ticket = gl.program_id(0)
    tickets = _announce(ticket, tickets, plan)
    schedule = read_schedule(plan)
    while ticket < schedule.items:
        stages = _request_weights(item_for(ticket, schedule, plan), stages, buffers, plan)
        ticket = gl.num_programs(0) + atomic_inc(buffers.counters + NEXT_TICKET, "relaxed")
        tickets = _announce(ticket, tickets, plan)


@gluon.jit
def _finished_pieces(item: Item, schedule: Schedule, buffers: StreamBuffers, plan: StreamPlan) -> gl.tensor:
    """A bit for each piece of the tile's activations that is in memory, or ALL_TILES once every tile's are."""
    PIECE_ITEMS: gl.constexpr = 2 * PIECE_CHANNELS // (BAND_ROWS * plan.up_bands)
    is_piece = lane_index() < PIECES
    counter = gl.where(is_piece, FINISHED + item.tile * PIECES + lane_index(), FINISHED_IN_ALL)
    due = PIECE_ITEMS * gl.where(is_piece, 1, schedule.tiles * (plan.inner // PIECE_CHANNELS))
    finished = ballot(load_global(buffers.counters + counter, True, (0,), "ld.acquire.gpu.global")[0] == due)
    sync_warp()
    if plan.gathers:
        fence_proxy_async_global()
    return gl.where(finished < 0, ALL_TILES, finished)


@gluon.jit
def _request_rows(rows: gl.tensor, source: gl.tensor, offsets: Registers, item: Item) -> None:
    """One step of each route's activations. Eight lanes share a route, and `offsets` are those of its row."""
    pitch = 2 * item.k_parts * UNIT_DEPTH + ROW_PADDING
    target = rows + (lane_index() >> 3) * pitch + (lane_index() & 7) * 16
    for first in range(0, item.k_parts * UNIT_DEPTH, PIECE_CHANNELS):
        no_unroll()
        for i in gl.static_range(len(offsets)):
            is_route, row = (
                4 * i + (lane_index() >> 3) < item.routes,
                source + (offsets[i] + first + (lane_index() & 7) * 8),
            )
            for line in gl.static_range(PIECE_CHANNELS // 64):
                cp_async_16(target + 4 * i * pitch + 2 * first + 128 * line, row + 64 * line, is_route)


@gluon.jit
def _await_gathering(buffers: StreamBuffers) -> None:
    gathered = 0
    while gathered != gl.num_programs(0):
        gathered = shuffle(load_global(buffers.counters + GATHERED, True, (0,), "ld.acquire.gpu.global")[0], 0)
    fence_proxy_async_global()


@gluon.jit
def fetch_activations(buffers: StreamBuffers, plan: StreamPlan) -> None:
    stages, tickets = start_rings(plan)
    schedule = read_schedule(plan)
    ticket, finished = gl.program_id(0), 0
    if plan.gathers and ticket < schedule.items:
        _await_gathering(buffers)
    while ticket < schedule.items:
        item = item_for(ticket, schedule, plan)
        channels = item.k_parts * UNIT_DEPTH  # of a step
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
            wait_empty(stages, SLEEPS=True)
            target, full = shared_base() + stages.stage * plan.stage_bytes + plan.activations, full_barrier(stages)
            if plan.gathers:
                arrive_expect_tx(full, 2 * stride, lane_index() == 0)
                cp_async_bulk(target, source, 2 * stride, full, lane_index() == 0, False)
            else:
                _request_rows(target, source, offsets, item)
                cp_async_mbarrier_arrive(full)
            source, needed, stages = source + stride, needed << pieces, advance(stages)
        tickets = advance(tickets)
        ticket = await_ticket(tickets, plan, SLEEPS=True)


@gluon.jit
def signal_progress(buffers: StreamBuffers, plan: StreamPlan) -> None:
    """Also, in the last CTA to leave, resets the counters for the next launch."""
    _, tickets = start_rings(plan)
    schedule = read_schedule(plan)
    if plan.gathers:
        bar_sync(GATHERING_BARRIER, CONSUMERS + 32)
        red_release_inc(buffers.counters + GATHERED, lane_index() == 0)
    ticket = await_ticket(tickets, plan, SLEEPS=True)
    while ticket < schedule.items:
        item = item_for(ticket, schedule, plan)
        piece = FINISHED + item.tile * PIECES + item.first_band * BAND_ROWS // (2 * PIECE_CHANNELS)
        counter = buffers.counters + gl.where(lane_index() == 0, piece, FINISHED_IN_ALL)
        mbarrier_wait(stored_barrier(tickets, plan), tickets.phase, SLEEPS=True)
        if ~item.is_down:
            red_release_inc(counter, lane_index() < 2)
        tickets = release(tickets)
        ticket = await_ticket(tickets, plan, SLEEPS=True)
    if atomic_inc(buffers.counters + DEPARTED, "acq_rel") == gl.num_programs(0) - 1:
        for word in range(4 * lane_index(), FINISHED + schedule.tiles * PIECES, 128):
            no_unroll()
            store_global(buffers.counters + word, (0, 0, 0, 0), True)
