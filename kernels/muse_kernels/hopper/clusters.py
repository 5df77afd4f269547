"""Clusters: a few CTAs that run at the same time and can write to one another's shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.memory import operand_list
from muse_kernels.hopper.threads import Registers, asm_volatile


@gluon.constexpr_function
def _st_async_ptx(words: int) -> str:
    return f"""{{
.reg .b32 target, barrier;
mapa.shared::cluster.u32 target, $1, $3;
mapa.shared::cluster.u32 barrier, $2, $3;
@$4 st.async.shared::cluster.mbarrier::complete_tx::bytes.v{words}.b32 [target], {operand_list(5, words)}, [barrier];
}}"""


@gluon.jit
def cluster_arrive() -> None:
    """Every thread calls this once, when it is ready for other CTAs to send to this one. It does not wait."""
    asm_volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;", "", ())


@gluon.jit
def cluster_wait() -> None:
    asm_volatile("barrier.cluster.wait;", "", ())


@gluon.jit
def st_async(rank: gl.tensor, address: gl.tensor, words: Registers, barrier: gl.tensor, guard: gl.tensor) -> None:
    """Stores two or four words in the shared memory of CTA `rank`, whose `barrier` counts their bytes."""
    gl.static_assert(len(words) == 2 or len(words) == 4, "st.async takes a vector of 8 or 16 bytes")
    operands = (address, barrier, rank, guard) + words
    asm_volatile(_st_async_ptx(len(words)), ",r,r,r,b" + ",r" * len(words), operands)
