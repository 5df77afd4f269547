"""The three single warps that keep the consumers fed.

Weights and activations have a warp each, because weights depend on nothing and must keep flowing
while activations are awaited. The third warp makes finished work visible to other CTAs, which
takes a fence that would otherwise stall a whole warpgroup.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import (
    BARRIER_BYTES,
    Ring,
    advanced,
    arrive_as_warp,
    arrive_expecting,
    copy_to_shared,
    filled_barrier,
    released,
    ring_start,
    wait_barrier,
    wait_emptied,
)
from muse_kernels.hopper.memory import load_global, shared_base, store_global, store_shared
from muse_kernels.hopper.threads import ballot, effect, from_lane, lane_index
from muse_kernels.moe.stream.layout import BAND_ROWS, HEADER_BYTES, UNIT_DEPTH
from muse_kernels.moe.stream.plan import (
    DEPARTED,
    FINISHED,
    FINISHED_PER_TILE,
    GATHERED,
    NEXT_TICKET,
    TICKET_SLOTS,
    WARPGROUPS,
    StreamBuffers,
    StreamPlan,
)
from muse_kernels.moe.stream.schedule import Item, await_ticket, item_for, read_schedule, share_of


@gluon.jit
def start_rings(plan: StreamPlan) -> tuple[Ring, Ring]:
    """The stages and the tickets."""
    stages = ring_start(shared_base() + plan.stage_ring, plan.stages)
    return stages, ring_start(shared_base() + plan.ticket_ring, TICKET_SLOTS)


@gluon.jit
def _count_one(counter: gl.tensor, ORDERING: gl.constexpr) -> gl.tensor:
    """The count before this warp's."""
    return from_lane(
        effect("@$2 atom." + ORDERING + ".gpu.global.add.u32 $0, [$1], 1;", ",l,b", (counter, lane_index() == 0)), 0
    )


@gluon.jit
def _announce(ticket: gl.tensor, tickets: Ring, plan: StreamPlan) -> Ring:
    wait_emptied(tickets)
    store_shared(shared_base() + plan.tickets + 4 * tickets.slot, (ticket,), lane_index() == 0)
    arrive_as_warp(filled_barrier(tickets))
    return advanced(tickets)


@gluon.jit
def _request_weights(item: Item, stages: Ring, buffers: StreamBuffers, plan: StreamPlan) -> Ring:
    """Each of the first four lanes fetches for one warpgroup."""
    warpgroup = lane_index()
    band, k_part = share_of(warpgroup, item)
    matrix = gl.where(item.is_down, buffers.down.bands, buffers.gate_up.bands)
    band += item.expert * gl.where(item.is_down, plan.hidden // BAND_ROWS, 2 * plan.inner // BAND_ROWS)
    header = matrix + band.to(gl.int64) * (HEADER_BYTES + item.depth // UNIT_DEPTH * plan.unit_bytes)
    unit, fetches = header + HEADER_BYTES + k_part * plan.unit_bytes, warpgroup < WARPGROUPS
    for step in range(item.steps):
        stage, filled = shared_base() + stages.slot * plan.stage_bytes, filled_barrier(stages)
        wait_emptied(stages)
        arrive_expecting(filled, plan.unit_bytes + gl.where(step == 0, HEADER_BYTES, 0), fetches)
        copy_to_shared(stage + warpgroup * plan.unit_bytes, unit, plan.unit_bytes, filled, fetches, plan.once)
        if step == 0:
            copy_to_shared(
                stage + plan.headers + warpgroup * HEADER_BYTES, header, HEADER_BYTES, filled, fetches, plan.once
            )
        unit += item.k_parts * plan.unit_bytes
        stages = advanced(stages)
    return stages


@gluon.jit
def fetch_weights(buffers: StreamBuffers, plan: StreamPlan) -> None:
    """Takes tickets until they run out. The first one past the end is announced too, and ends the other warps' loops."""
    stages, tickets = start_rings(plan)
    ticket = gl.program_id(0)
    tickets = _announce(ticket, tickets, plan)
    schedule = read_schedule(plan)
    while ticket < schedule.items:
        stages = _request_weights(item_for(ticket, schedule, plan), stages, buffers, plan)
        ticket = gl.num_programs(0) + _count_one(buffers.counters + NEXT_TICKET, "relaxed")
        tickets = _announce(ticket, tickets, plan)


@gluon.jit
def _finished_units(item: Item, buffers: StreamBuffers, plan: StreamPlan) -> gl.tensor:
    """A bit for each 256 of K whose activations are in memory and may be copied."""
    counter = gl.where(
        item.is_down, FINISHED + item.tile * FINISHED_PER_TILE + lane_index() % FINISHED_PER_TILE, GATHERED
    )
    due = gl.where(
        item.is_down, 2 * UNIT_DEPTH // (BAND_ROWS * plan.up_bands), gl.minimum(buffers.tokens, gl.num_programs(0))
    )
    finished = ballot(load_global(buffers.counters + counter, True, (0,), "ld.acquire.gpu.global")[0] == due)
    effect("fence.proxy.async.global;", "", ())
    return finished


@gluon.jit
def fetch_activations(buffers: StreamBuffers, plan: StreamPlan) -> None:
    stages, tickets = start_rings(plan)
    schedule = read_schedule(plan)
    ticket, finished = await_ticket(tickets, plan), 0
    while ticket < schedule.items:
        item = item_for(ticket, schedule, plan)
        source = gl.where(item.is_down, buffers.tiled_h, buffers.tiled_x) + item.first_route * item.depth
        values, needed = item.k_parts * UNIT_DEPTH * item.routes, (1 << item.k_parts) - 1
        finished = gl.where(item.is_down, 0, finished)
        for _ in range(item.steps):
            while finished & needed != needed:
                finished = _finished_units(item, buffers, plan)
            target, filled = shared_base() + stages.slot * plan.stage_bytes + plan.activations, filled_barrier(stages)
            wait_emptied(stages)
            arrive_expecting(filled, 2 * values, lane_index() == 0)
            copy_to_shared(target, source, 2 * values, filled, lane_index() == 0, False)
            source, needed, stages = source + values, needed << item.k_parts, advanced(stages)
        tickets = advanced(tickets)
        ticket = await_ticket(tickets, plan)


@gluon.jit
def _release_one(counter: gl.tensor, guard: gl.tensor) -> None:
    effect("@$2 red.release.gpu.global.add.u32 [$1], 1;", ",l,b", (counter, guard & (lane_index() == 0)))


@gluon.jit
def signal_progress(buffers: StreamBuffers, plan: StreamPlan) -> None:
    """Also, in the last CTA to leave, resets the counters for the next launch."""
    _, tickets = start_rings(plan)
    schedule = read_schedule(plan)
    wait_barrier(shared_base() + plan.gathered_barrier, 0)
    _release_one(buffers.counters + GATHERED, gl.program_id(0) < buffers.tokens)
    ticket = await_ticket(tickets, plan)
    while ticket < schedule.items:
        item = item_for(ticket, schedule, plan)
        unit = item.first_band * BAND_ROWS // (2 * UNIT_DEPTH)
        wait_barrier(shared_base() + plan.stored_barriers + tickets.slot * BARRIER_BYTES, tickets.phase)
        _release_one(buffers.counters + FINISHED + item.tile * FINISHED_PER_TILE + unit, ~item.is_down)
        tickets = released(tickets)
        ticket = await_ticket(tickets, plan)
    if _count_one(buffers.counters + DEPARTED, "acq_rel") == gl.num_programs(0) - 1:
        for word in range(4 * lane_index(), FINISHED + schedule.tiles * FINISHED_PER_TILE, 128):
            store_global(buffers.counters + word, (0, 0, 0, 0), True)
