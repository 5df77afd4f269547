"""A warp's own ring of units. It needs no barrier for empty slots, since the warp refills those that it has read.

Requests follow the clock. Warps that ask for all they can hold only lengthen the memory's queues. The SMs are then
served unevenly, so the slowest finish late, and every word of activations waits behind the weights.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import (
    BARRIER_BYTES,
    arrive_expect_tx,
    fence_proxy_async,
    mbarrier_init,
    mbarrier_wait,
)
from muse_kernels.hopper.copies import cp_async_bulk
from muse_kernels.hopper.memory import shared_base
from muse_kernels.hopper.threads import asm_volatile, bfind, elect_one, lane_index, no_unroll, shuffle, sync_warp
from muse_kernels.moe.one_token.plan import (
    MULTIPLYING_CTAS,
    ONE_TOKEN_WARPS,
    WARP_UNITS,
    CtaNTiles,
    OneTokenBuffers,
    OneTokenPlan,
)
from muse_kernels.moe.stream.layout import BASES_BYTES, HEADER_BYTES

LEAD_NS = gl.constexpr(1300)  # by which requests are ahead of the memory's pace


@gluon.jit
def _slot(count: gl.tensor, warp: gl.tensor, plan: OneTokenPlan) -> tuple[gl.tensor, gl.tensor]:
    """The address and the barrier of the warp's unit that has `count` before it."""
    slot = warp * plan.slots + (count.to(gl.uint32) % plan.slots).to(gl.int32)
    return shared_base() + slot * plan.slot_bytes, shared_base() + plan.barriers + slot * BARRIER_BYTES


@gluon.jit
def open_ring(warp: gl.tensor, plan: OneTokenPlan) -> None:
    if elect_one():
        for slot in gl.static_range(plan.slots):
            mbarrier_init(_slot(gl.to_tensor(slot), warp, plan)[1], 1, True)
    fence_proxy_async()


@gluon.jit
def now_ns() -> gl.tensor:
    return asm_volatile("mov.u32 $0, %globaltimer_lo;", "", ())


@gluon.jit
def _request_unit(header: gl.tensor, count: gl.tensor, warp: gl.tensor, plan: OneTokenPlan) -> None:
    """By one lane."""
    gl.static_assert(WARP_UNITS == 2, "the lowest bit of a count is the unit's place in its N tile")
    unit = header + (HEADER_BYTES + ((count & 1) * ONE_TOKEN_WARPS + warp) * plan.unit_bytes)
    slot, full = _slot(count, warp, plan)
    arrive_expect_tx(full, plan.slot_bytes, True)
    cp_async_bulk(slot, unit, plan.unit_bytes, full, True, False)
    cp_async_bulk(slot + plan.unit_bytes, header, BASES_BYTES, full, True, False)


@gluon.jit
def request_units(
    requested: gl.tensor,
    wanted: gl.tensor,
    warp: gl.tensor,
    n_tiles: CtaNTiles,
    buffers: OneTokenBuffers,
    plan: OneTokenPlan,
) -> gl.tensor:
    """Until `wanted` of the warp's units have been requested, or all. Returns how many have."""
    of_expert = gl.where(lane_index() >= 2 * n_tiles.experts, MULTIPLYING_CTAS, 2 * MULTIPLYING_CTAS)
    offsets = (n_tiles.expert * of_expert + n_tiles.in_matrix) * plan.n_tile_bytes
    while requested < gl.minimum(wanted, 3 * WARP_UNITS * n_tiles.experts):
        no_unroll()
        index = requested >> 1
        matrix = gl.where(index >= 2 * n_tiles.experts, buffers.down.packed, buffers.gate_up.packed)
        header = matrix + shuffle(offsets, index)
        if elect_one():
            _request_unit(header, requested, warp, plan)
        sync_warp()
        requested += 1
    return requested


@gluon.jit
def request_first_n_tile(mask: gl.tensor, warp: gl.tensor, buffers: OneTokenBuffers, plan: OneTokenPlan) -> gl.tensor:
    """Straight from the mask of experts, since memory is idle until this is done. Returns the number of units."""
    n_tile = 2 * (bfind(mask & -mask) * MULTIPLYING_CTAS + gl.program_id(0))
    header = buffers.gate_up.packed + n_tile * plan.n_tile_bytes
    if mask != 0:  # noqa: SIM102 (the assembler must see a branch on `elect_one` alone)
        if elect_one():
            for count in gl.static_range(WARP_UNITS):
                _request_unit(header, gl.to_tensor(count), warp, plan)
    sync_warp()
    return gl.to_tensor(WARP_UNITS)


@gluon.jit
def units_due(consumed: gl.tensor, started: gl.tensor, plan: OneTokenPlan) -> gl.tensor:
    """How many a warp should have requested by now. Whatever the clock says, it gets the next one that it needs."""
    due = shuffle(((now_ns() - started + LEAD_NS).to(gl.uint32) // plan.unit_ns).to(gl.int32), 0)
    return gl.minimum(gl.maximum(due, consumed + 1), consumed + plan.slots)


@gluon.jit
def wait_unit(count: gl.tensor, warp: gl.tensor, plan: OneTokenPlan) -> gl.tensor:
    """Returns its address."""
    slot, full = _slot(count, warp, plan)
    mbarrier_wait(full, (count.to(gl.uint32) // plan.slots).to(gl.int32) & 1, SLEEPS=True)
    return slot
