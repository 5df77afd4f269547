"""Barriers in shared memory, and the rings built from them."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.threads import effect, lane_index, sync_warp

BARRIER_BYTES = gl.constexpr(8)

WAIT_FOR_PHASE = gl.constexpr("""{
.reg .pred done;
again: mbarrier.try_wait.parity.shared::cta.b64 done, [$1], $2;
@!done bra again;
}""")


@gluon.jit
def init_barrier(barrier: gl.tensor, arrivals: gl.tensor, guard: gl.tensor) -> None:
    effect("@$3 mbarrier.init.shared::cta.b64 [$1], $2;", ",r,r,b", (barrier, arrivals, guard))


@gluon.jit
def publish_to_async_units() -> None:
    """Orders this thread's ordinary writes to shared memory before later bulk copies and wgmma."""
    effect("fence.proxy.async.shared::cta;", "", ())


@gluon.jit
def wait_barrier(barrier: gl.tensor, phase: gl.tensor) -> None:
    effect(WAIT_FOR_PHASE, ",r,r", (barrier, phase))


@gluon.jit
def arrive_as_warp(barrier: gl.tensor) -> None:
    sync_warp()
    effect("@$2 mbarrier.arrive.shared::cta.b64 _, [$1];", ",r,b", (barrier, lane_index() == 0))


@gluon.jit
def arrive_expecting(barrier: gl.tensor, size: gl.tensor, guard: gl.tensor) -> None:
    """The phase then also waits for `size` bytes of copies."""
    effect("@$3 mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;", ",r,r,b", (barrier, size, guard))


class Ring(NamedTuple):
    """One warp's place in a ring of slots. Each slot has two barriers: filled, then emptied."""

    barriers: gl.tensor
    slots: gl.tensor
    slot: gl.tensor
    phase: gl.tensor


@gluon.jit
def ring_start(barriers: gl.tensor, SLOTS: gl.constexpr) -> Ring:
    return Ring(barriers, gl.to_tensor(SLOTS), gl.to_tensor(0), gl.to_tensor(0))


@gluon.jit
def init_ring(ring: Ring, index: gl.tensor, FILLERS: gl.constexpr, EMPTIERS: gl.constexpr) -> None:
    """Threads with `index` from 0 to twice the slots each set up one barrier."""
    arrivals = gl.where(index & 1 == 0, FILLERS, EMPTIERS)
    init_barrier(ring.barriers + index * BARRIER_BYTES, arrivals, (index >= 0) & (index < 2 * ring.slots))


@gluon.jit
def filled_barrier(ring: Ring) -> gl.tensor:
    return ring.barriers + ring.slot * 2 * BARRIER_BYTES


@gluon.jit
def wait_filled(ring: Ring) -> None:
    wait_barrier(filled_barrier(ring), ring.phase)


@gluon.jit
def wait_emptied(ring: Ring) -> None:
    wait_barrier(filled_barrier(ring) + BARRIER_BYTES, ring.phase ^ 1)


@gluon.jit
def advanced(ring: Ring) -> Ring:
    wraps = ring.slot + 1 == ring.slots
    return Ring(ring.barriers, ring.slots, gl.where(wraps, 0, ring.slot + 1), ring.phase ^ wraps.to(gl.int32))


@gluon.jit
def released(ring: Ring) -> Ring:
    """This warp is done with the slot."""
    arrive_as_warp(filled_barrier(ring) + BARRIER_BYTES)
    return advanced(ring)
