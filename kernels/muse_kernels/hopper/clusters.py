"""Clusters: a few CTAs that run at the same time and can write to one another's shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import arrive_expect_tx, mbarrier_init
from muse_kernels.hopper.memory import operand_list, vector_type
from muse_kernels.hopper.threads import Registers, asm_volatile, sync_warp, thread_index

# A cluster's CTAs -> the SMs of 132 that such clusters can fill, since each must lie within one GPC.
FILLED_SMS = {1: 132, 2: 132, 3: 108, 4: 112, 6: 96, 8: 96}


@gluon.constexpr_function
def _st_async_ptx(words: int) -> str:
    values = operand_list(5, words) if words > 1 else "$5"
    return f"""{{
.reg .b32 target, barrier;
mapa.shared::cluster.u32 target, $1, $3;
mapa.shared::cluster.u32 barrier, $2, $3;
@$4 st.async.shared::cluster.mbarrier::complete_tx::bytes{vector_type(words)} [target], {values}, [barrier];
}}"""


@gluon.jit
def open_inbox_barrier(barrier: gl.tensor, size: gl.tensor) -> None:
    """Sets up the barrier that waits for `size` bytes from other CTAs. Whole warps call this, the first among them."""
    mbarrier_init(barrier, 1, thread_index() == 0)
    sync_warp()  # the set-up becomes an instruction of the whole warp, which racecheck otherwise warns of
    arrive_expect_tx(barrier, size, thread_index() == 0)


@gluon.jit
def cluster_arrive() -> None:
    """Every thread calls this once, when it is ready for other CTAs to send to this one. It does not wait."""
    asm_volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;", "", ())


@gluon.jit
def cluster_wait() -> None:
    """Every thread that has arrived calls this once: before it sends anything, or else at any time before it exits."""
    asm_volatile("barrier.cluster.wait;", "", ())


@gluon.jit
def st_async(rank: gl.tensor, address: gl.tensor, words: Registers, barrier: gl.tensor, guard: gl.tensor) -> None:
    """Stores one, two or four words in the shared memory of CTA `rank`, whose `barrier` counts their bytes."""
    operands = (address, barrier, rank, guard) + words
    asm_volatile(_st_async_ptx(len(words)), ",r,r,r,b" + ",r" * len(words), operands)
