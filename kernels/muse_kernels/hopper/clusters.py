"""Clusters: a few CTAs that run at the same time and can write to one another's shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import BARRIER_BYTES, PipelineState, advance, full_barrier
from muse_kernels.hopper.memory import operand_list
from muse_kernels.hopper.threads import Registers, asm_volatile, lane_index, sync_warp

ARRIVE_AT_RANK = gl.constexpr("""{
.reg .b32 barrier;
@$3 mapa.shared::cluster.u32 barrier, $1, $2;
@$3 mbarrier.arrive.shared::cluster.b64 _, [barrier];
}""")
TMA_LOAD_MULTICAST = gl.constexpr(
    "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
    " [$1], [$2, {$3, $4}], [$5], $6;"
)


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
    """Every thread calls this once, when its CTA may be sent to as far as it is concerned. It does not wait."""
    asm_volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;", "", ())


@gluon.jit
def cluster_wait() -> None:
    asm_volatile("barrier.cluster.wait;", "", ())


@gluon.jit
def st_async(rank: gl.tensor, address: gl.tensor, words: Registers, barrier: gl.tensor, guard: gl.tensor) -> None:
    """Two or four words into the shared memory of that CTA, whose `barrier` counts their bytes."""
    gl.static_assert(len(words) == 2 or len(words) == 4, "st.async takes a vector of 8 or 16 bytes")
    operands = (address, barrier, rank, guard) + words
    asm_volatile(_st_async_ptx(len(words)), ",r,r,r,b" + ",r" * len(words), operands)


@gluon.jit
def tma_load_multicast(
    target: gl.tensor, descriptor: gl.tensor, row: gl.tensor, column: gl.tensor, barrier: gl.tensor, CTAS: gl.constexpr
) -> None:
    """`tma_load` to the same place in every CTA, each of whose barriers counts the bytes."""
    asm_volatile(TMA_LOAD_MULTICAST, ",r,l,r,r,r,n", (target, descriptor, column, row, barrier, (1 << CTAS) - 1))


@gluon.jit
def release_in_cluster(pipe: PipelineState, CTAS: gl.constexpr) -> PipelineState:
    """Tells every CTA that this warp is done with the stage."""
    sync_warp()
    asm_volatile(ARRIVE_AT_RANK, ",r,r,b", (full_barrier(pipe) + BARRIER_BYTES, lane_index(), lane_index() < CTAS))
    return advance(pipe)
