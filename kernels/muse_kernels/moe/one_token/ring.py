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
from muse_kernels.hopper.threads import asm_volatile, elect_one, lane_index, no_unroll, shuffle, sync_warp
from muse_kernels.moe.layout import BASES_BYTES, HEADER_BYTES
from muse_kernels.moe.one_token.plan import (
    MULTIPLYING_CTAS,
    ONE_TOKEN_WARPS,
    CtaNTiles,
    OneTokenBuffers,
    OneTokenPlan,
    has_unit,
)

FIRST_UNITS = gl.constexpr(2)  # how many a warp requests at the start
LEAD_NS = gl.constexpr(1300)  # how far the requests run ahead of the memory's pace


@gluon.jit
def ring_slot(count: gl.tensor, warp: gl.tensor, plan: OneTokenPlan) -> tuple[gl.tensor, gl.tensor]:
    """Returns the address and the barrier of the slot for the warp's unit number `count`."""
    slot = warp * plan.slots + (count.to(gl.uint32) % plan.slots).to(gl.int32)
    return shared_base() + slot * plan.slot_bytes, shared_base() + plan.barriers + slot * BARRIER_BYTES


@gluon.jit
def open_ring(warp: gl.tensor, plan: OneTokenPlan) -> None:
    if elect_one():
        for slot in gl.static_range(plan.slots):
            mbarrier_init(ring_slot(gl.to_tensor(slot), warp, plan)[1], 1, True)
    fence_proxy_async()


@gluon.jit
def now_ns() -> gl.tensor:
    return asm_volatile("mov.u32 $0, %globaltimer_lo;", "", ())


@gluon.jit
def _request_unit(
    header: gl.tensor, is_down: gl.tensor, turn: gl.tensor, count: gl.tensor, warp: gl.tensor, plan: OneTokenPlan
) -> None:
    """One lane calls this to copy a unit and its bases. An empty turn takes a slot too, so all warps count alike."""
    unit = turn * ONE_TOKEN_WARPS + warp
    slot, full = ring_slot(count, warp, plan)
    exists = has_unit(unit, is_down, plan)
    arrive_expect_tx(full, gl.where(exists, plan.slot_bytes, 0), True)
    if exists:
        cp_async_bulk(slot, header + (HEADER_BYTES + unit * plan.unit_bytes), plan.unit_bytes, full, True, False)
        cp_async_bulk(slot + plan.unit_bytes, header, BASES_BYTES, full, True, False)


@gluon.jit
def _n_tile_and_turn(count: gl.tensor, n_tiles: CtaNTiles, plan: OneTokenPlan) -> tuple[gl.tensor, gl.tensor]:
    n_tile = count.to(gl.uint32) // plan.up.turns
    turn = count.to(gl.uint32) % plan.up.turns
    if plan.down.turns != plan.up.turns:
        later = count - n_tiles.ups * plan.up.turns
        n_tile = gl.where(later >= 0, n_tiles.ups + later.to(gl.uint32) // plan.down.turns, n_tile)
        turn = gl.where(later >= 0, later.to(gl.uint32) % plan.down.turns, turn)
    return n_tile.to(gl.int32), turn.to(gl.int32)


@gluon.jit
def request_units(
    requested: gl.tensor,
    wanted: gl.tensor,
    warp: gl.tensor,
    n_tiles: CtaNTiles,
    buffers: OneTokenBuffers,
    plan: OneTokenPlan,
) -> gl.tensor:
    """Requests the warp's units until there are `wanted` in all, or none is left. Returns the new `requested`."""
    matrix_n_tiles = gl.where(lane_index() >= n_tiles.ups, plan.down.n_tiles, plan.up.n_tiles)
    numbers = n_tiles.expert * matrix_n_tiles + n_tiles.in_matrix
    turns = n_tiles.total * plan.down.turns + n_tiles.ups * (plan.up.turns - plan.down.turns)
    while requested < gl.minimum(wanted, turns):
        no_unroll()
        n_tile, turn = _n_tile_and_turn(requested, n_tiles, plan)
        is_down = n_tile >= n_tiles.ups
        size = gl.where(is_down, plan.down.n_tile_bytes, plan.up.n_tile_bytes)
        header = gl.where(is_down, buffers.down.packed, buffers.gate_up.packed)
        header += shuffle(numbers, n_tile).to(gl.int64) * size
        if elect_one():
            _request_unit(header, is_down, turn, requested, warp, plan)
        sync_warp()
        requested += 1
    return requested


@gluon.jit
def request_first_units(expert: gl.tensor, warp: gl.tensor, buffers: OneTokenBuffers, plan: OneTokenPlan) -> gl.tensor:
    """Requests units of the token's first expert at once, since memory is idle until then. Returns how many."""
    UNITS: gl.constexpr = min(FIRST_UNITS, plan.up.turns)
    is_first = gl.program_id(0) < plan.up.n_tiles if plan.up.n_tiles < MULTIPLYING_CTAS else gl.to_tensor(True)
    header = buffers.gate_up.packed + (expert * plan.up.n_tiles + gl.program_id(0)).to(gl.int64) * plan.up.n_tile_bytes
    if is_first & (expert >= 0):  # noqa: SIM102 (the assembler must see a branch on `elect_one` alone)
        if elect_one():
            for turn in gl.static_range(UNITS):
                _request_unit(header, gl.to_tensor(False), gl.to_tensor(turn), gl.to_tensor(turn), warp, plan)
    sync_warp()
    return gl.where(is_first, UNITS, 0)


@gluon.jit
def units_due(consumed: gl.tensor, started: gl.tensor, plan: OneTokenPlan) -> gl.tensor:
    """Counts the units that a warp should have requested by now. Whatever the clock says, that includes its next."""
    due = shuffle(((now_ns() - started + LEAD_NS).to(gl.uint32) // plan.turn_ns).to(gl.int32), 0)
    return gl.minimum(gl.maximum(due, consumed + 1), consumed + plan.slots)


@gluon.jit
def wait_unit(count: gl.tensor, warp: gl.tensor, plan: OneTokenPlan) -> gl.tensor:
    """Waits for the warp's unit number `count`, and returns its address."""
    slot, full = ring_slot(count, warp, plan)
    mbarrier_wait(full, (count.to(gl.uint32) // plan.slots).to(gl.int32) & 1, SLEEPS=True)
    return slot
