"""Clusters: a few CTAs that run at the same time and can write to one another's shared memory."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import BARRIER_BYTES, Ring, advanced, filled_barrier
from muse_kernels.hopper.memory import operand_list
from muse_kernels.hopper.threads import Registers, effect, lane_index, sync_warp

ARRIVE_AT_RANK = gl.constexpr("""{
.reg .b32 barrier;
@$3 mapa.shared::cluster.u32 barrier, $1, $2;
@$3 mbarrier.arrive.shared::cluster.b64 _, [barrier];
}""")
MULTICAST_BOX = gl.constexpr(
    "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
    " [$1], [$2, {$3, $4}], [$5], $6;"
)


@gluon.constexpr_function
def _send_ptx(words: int) -> str:
    return f"""{{
.reg .b32 target, barrier;
mapa.shared::cluster.u32 target, $1, $3;
mapa.shared::cluster.u32 barrier, $2, $3;
@$4 st.async.shared::cluster.mbarrier::complete_tx::bytes.v{words}.b32 [target], {operand_list(5, words)}, [barrier];
}}"""


def launch_clusters(kernel: Any, grid: tuple[int, ...], ctas: int, *arguments: Any, **options: Any) -> None:
    """`grid[0]` counts clusters, and `program_id(0)` their CTAs. The constant arguments must determine `ctas`.

    Gluon's own `num_ctas` has to be a power of two. A kernel that has no block tensors is the same
    code for any number, so it is compiled for one CTA and only its launcher is told otherwise.
    """
    if compiled := kernel.warmup(*arguments, grid=grid, **options):  # None where a hook skips compiling
        compiled.packed_metadata = compiled.metadata.num_warps, ctas, compiled.metadata.shared
        kernel[grid](*arguments, **options)


@gluon.jit
def arrive_in_cluster() -> None:
    """Every thread calls this once, when its CTA may be sent to as far as it is concerned. It does not wait."""
    effect("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;", "", ())


@gluon.jit
def await_cluster() -> None:
    effect("barrier.cluster.wait;", "", ())


@gluon.jit
def send_words(rank: gl.tensor, address: gl.tensor, words: Registers, barrier: gl.tensor, guard: gl.tensor) -> None:
    """Two or four words into the shared memory of that CTA, whose `barrier` counts their bytes."""
    operands = (address, barrier, rank, guard) + words
    effect(_send_ptx(len(words)), ",r,r,r,b" + ",r" * len(words), operands)


@gluon.jit
def multicast_box(
    target: gl.tensor, described: gl.tensor, row: gl.tensor, column: gl.tensor, barrier: gl.tensor, CTAS: gl.constexpr
) -> None:
    """`copy_box` to the same place in every CTA, each of whose barriers counts the bytes."""
    effect(MULTICAST_BOX, ",r,l,r,r,r,n", (target, described, column, row, barrier, (1 << CTAS) - 1))


@gluon.jit
def released_in_cluster(ring: Ring, CTAS: gl.constexpr) -> Ring:
    """Tells every CTA that this warp is done with the slot."""
    sync_warp()
    effect(ARRIVE_AT_RANK, ",r,r,b", (filled_barrier(ring) + BARRIER_BYTES, lane_index(), lane_index() < CTAS))
    return advanced(ring)
