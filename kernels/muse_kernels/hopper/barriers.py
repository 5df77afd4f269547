"""mbarriers, and the producer-consumer pipelines built from them."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.threads import asm_volatile, lane_index, sync_warp

BARRIER_BYTES = gl.constexpr(8)

WAIT_FOR_PHASE = gl.constexpr("""{
.reg .pred done;
again: mbarrier.try_wait.parity.shared::cta.b64 done, [$1], $2;
@!done bra again;
}""")
SLEEP_FOR_PHASE = gl.constexpr(WAIT_FOR_PHASE.value.replace("$2;", "$2, 1000000;"))


@gluon.jit
def mbarrier_init(barrier: gl.tensor, ARRIVALS: gl.constexpr, guard: gl.tensor) -> None:
    """Call this in one thread. Given a barrier in each lane, the assembler sets them up in a slow loop."""
    asm_volatile("@$3 mbarrier.init.shared::cta.b64 [$1], $2;", ",r,n,b", (barrier, ARRIVALS, guard))


@gluon.jit
def fence_proxy_async() -> None:
    """Orders this thread's ordinary writes to shared memory before later bulk copies and wgmma."""
    asm_volatile("fence.proxy.async.shared::cta;", "", ())


@gluon.jit
def fence_proxy_async_global() -> None:
    """Orders the writes to global memory that this thread has acquired before its later bulk copies."""
    asm_volatile("fence.proxy.async.global;", "", ())


@gluon.jit
def mbarrier_wait(barrier: gl.tensor, phase: gl.tensor, SLEEPS: gl.constexpr = False) -> None:
    """A warp that waits long should sleep, or it takes a fifth of its scheduler's turns."""
    asm_volatile(SLEEP_FOR_PHASE if SLEEPS else WAIT_FOR_PHASE, ",r,r", (barrier, phase))


@gluon.jit
def warp_arrive(barrier: gl.tensor) -> None:
    sync_warp()
    asm_volatile("@$2 mbarrier.arrive.shared::cta.b64 _, [$1];", ",r,b", (barrier, lane_index() == 0))


@gluon.jit
def arrive_expect_tx(barrier: gl.tensor, size: gl.tensor, guard: gl.tensor) -> None:
    """Arrives at the barrier, and makes its phase also wait for `size` bytes of copies."""
    asm_volatile("@$3 mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;", ",r,r,b", (barrier, size, guard))


class PipelineState(NamedTuple):
    """One warp's place in a ring of stages. Each stage has two barriers: full, then empty."""

    barriers: gl.tensor
    stages: gl.tensor
    stage: gl.tensor
    phase: gl.tensor


@gluon.jit
def make_pipeline_state(barriers: gl.tensor, STAGES: gl.constexpr) -> PipelineState:
    return PipelineState(barriers, gl.to_tensor(STAGES), gl.to_tensor(0), gl.to_tensor(0))


@gluon.constexpr_function
def _init_pipeline_ptx(stages: int, full_arrivals: int, empty_arrivals: int) -> str:
    counts = (full_arrivals, empty_arrivals) * stages
    inits = [f"mbarrier.init.shared::cta.b64 [$1 + {8 * i}], {count};" for i, count in enumerate(counts)]
    return "{ @!$2 bra skip;" + "".join(inits) + "skip: }"


@gluon.jit
def init_pipeline(
    barriers: gl.tensor,
    STAGES: gl.constexpr,
    FULL_ARRIVALS: gl.constexpr,
    EMPTY_ARRIVALS: gl.constexpr,
    guard: gl.tensor,
) -> None:
    asm_volatile(_init_pipeline_ptx(STAGES, FULL_ARRIVALS, EMPTY_ARRIVALS), ",r,b", (barriers, guard))


@gluon.jit
def full_barrier(pipe: PipelineState) -> gl.tensor:
    return pipe.barriers + pipe.stage * 2 * BARRIER_BYTES


@gluon.jit
def wait_full(pipe: PipelineState, SLEEPS: gl.constexpr = False) -> None:
    mbarrier_wait(full_barrier(pipe), pipe.phase, SLEEPS)


@gluon.jit
def wait_empty(pipe: PipelineState, SLEEPS: gl.constexpr = False) -> None:
    mbarrier_wait(full_barrier(pipe) + BARRIER_BYTES, pipe.phase ^ 1, SLEEPS)


@gluon.jit
def advance(pipe: PipelineState) -> PipelineState:
    wraps = pipe.stage + 1 == pipe.stages
    stage = gl.where(wraps, 0, pipe.stage + 1)
    return PipelineState(pipe.barriers, pipe.stages, stage, pipe.phase ^ wraps.to(gl.int32))


@gluon.jit
def release(pipe: PipelineState) -> PipelineState:
    """Tells the producer that this warp is done with the stage, and moves on to the next."""
    warp_arrive(full_barrier(pipe) + BARRIER_BYTES)
    return advance(pipe)
