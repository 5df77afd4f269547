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
SLEEP_FOR_PHASE = gl.constexpr(WAIT_FOR_PHASE.value.replace("$2;", "$2, 1000000;"))


@gluon.jit
def init_barrier(barrier: gl.tensor, ARRIVALS: gl.constexpr, guard: gl.tensor) -> None:
    """For one thread. Given a barrier in each lane, the assembler sets them up in a slow loop."""
    effect("@$3 mbarrier.init.shared::cta.b64 [$1], $2;", ",r,n,b", (barrier, ARRIVALS, guard))


@gluon.jit
def publish_to_async_units() -> None:
    """Orders this thread's ordinary writes to shared memory before later bulk copies and wgmma."""
    effect("fence.proxy.async.shared::cta;", "", ())


@gluon.jit
def publish_global_to_async_units() -> None:
    """The same for all the writes to global memory that this thread has acquired."""
    effect("fence.proxy.async.global;", "", ())


@gluon.jit
def wait_barrier(barrier: gl.tensor, phase: gl.tensor, SLEEPS: gl.constexpr = False) -> None:
    """A warp that waits long should sleep, or it takes a fifth of its scheduler's turns."""
    effect(SLEEP_FOR_PHASE if SLEEPS else WAIT_FOR_PHASE, ",r,r", (barrier, phase))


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


@gluon.constexpr_function
def _init_ring_ptx(slots: int, fillers: int, emptiers: int) -> str:
    inits = [
        f"mbarrier.init.shared::cta.b64 [$1 + {8 * i}], {emptiers if i % 2 else fillers};" for i in range(2 * slots)
    ]
    return "{ @!$2 bra skip;" + "".join(inits) + "skip: }"


@gluon.jit
def init_ring(
    barriers: gl.tensor, SLOTS: gl.constexpr, FILLERS: gl.constexpr, EMPTIERS: gl.constexpr, guard: gl.tensor
) -> None:
    effect(_init_ring_ptx(SLOTS, FILLERS, EMPTIERS), ",r,b", (barriers, guard))


@gluon.jit
def filled_barrier(ring: Ring) -> gl.tensor:
    return ring.barriers + ring.slot * 2 * BARRIER_BYTES


@gluon.jit
def wait_filled(ring: Ring, SLEEPS: gl.constexpr = False) -> None:
    wait_barrier(filled_barrier(ring), ring.phase, SLEEPS)


@gluon.jit
def wait_emptied(ring: Ring, SLEEPS: gl.constexpr = False) -> None:
    wait_barrier(filled_barrier(ring) + BARRIER_BYTES, ring.phase ^ 1, SLEEPS)


@gluon.jit
def advanced(ring: Ring) -> Ring:
    wraps = ring.slot + 1 == ring.slots
    return Ring(ring.barriers, ring.slots, gl.where(wraps, 0, ring.slot + 1), ring.phase ^ wraps.to(gl.int32))


@gluon.jit
def released(ring: Ring) -> Ring:
    """This warp is done with the slot."""
    arrive_as_warp(filled_barrier(ring) + BARRIER_BYTES)
    return advanced(ring)
