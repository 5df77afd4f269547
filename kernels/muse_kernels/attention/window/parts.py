"""From the warps' partial results to the output, through the cluster's shared memory.

Query head h belongs to warp h // ctas of CTA h % ctas. Its inbox has a row of 64 FP16 sums from
every warp of the cluster, and then each one's largest score and total weight.

These parts are not normalised, and are merged 16 at a time. The other kernels' merge takes them eight at a time, which
would make a longer chain of MMAs out of the 64 here.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.problem import GROUP, HEAD_DIM, HEAD_NORM_EPSILON
from muse_kernels.attention.window.plan import Task, WindowBuffers, WindowPlan, head_of
from muse_kernels.hopper.barriers import mbarrier_wait
from muse_kernels.hopper.clusters import cluster_wait, open_inbox_barrier, st_async
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import ldmatrix, load_global_half, load_shared, shared_base, store_global_half
from muse_kernels.hopper.mma import mma
from muse_kernels.hopper.numbers import fast_exp2, fast_reciprocal, fast_sigmoid, pack_bf16, pack_fp16, sum_of_squares
from muse_kernels.hopper.reductions import warp_reduce_max
from muse_kernels.hopper.shared_layout import SharedLayout
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    as_word,
    lane_index,
    shuffle,
    shuffle_xor,
    warp_reduce_sum,
    zero_registers,
)
from muse_kernels.hopper.wgmma import swizzle_128b

WINDOW_PART = SharedLayout(sums=2 * HEAD_DIM, largest_score=4, total_weight=4)  # what a warp sends for one head
SUMS_BYTES, PART_BYTES = gl.constexpr(WINDOW_PART["largest_score"]), gl.constexpr(WINDOW_PART.size)
INBOXES = gl.constexpr(128)  # after the barrier


@gluon.constexpr_function
def window_shared_bytes(warps: int, ctas: int) -> int:
    return INBOXES.value + max(GROUP.value, ctas) * warps * PART_BYTES.value


@gluon.jit
def _inbox_of(head: gl.tensor, plan: WindowPlan) -> gl.tensor:
    return shared_base() + INBOXES + head // plan.ctas * (plan.ctas * plan.warps * PART_BYTES)


@gluon.jit
def open_inboxes(plan: WindowPlan) -> None:
    open_inbox_barrier(shared_base(), window_shared_bytes(plan.warps, plan.ctas) - INBOXES)


@gluon.jit
def send_part(
    sums: Registers, row_max: gl.tensor, total: gl.tensor, warp: gl.tensor, task: Task, plan: WindowPlan
) -> None:
    """Lane 4g + t has head g's `row_max` and `total`, and the sums of channels 8g to 8g + 7 for heads 2t and 2t + 1."""
    part = task.rank * plan.warps + warp
    g = lane_index() >> 2
    t = lane_index() & 3
    cluster_wait()
    weights = _inbox_of(g, plan) + plan.ctas * plan.warps * SUMS_BYTES + 8 * part
    st_async(g % plan.ctas, weights, (as_word(row_max), as_word(total)), shared_base(), t == 0)
    for i in gl.static_range(2):
        head = 2 * t + i
        words = [pack_fp16(channels[i], channels[2 + i]) for channels in sums]
        st_async(head % plan.ctas, _inbox_of(head, plan) + swizzle_128b(part, g), words, shared_base(), True)


@gluon.jit
def _output_channel() -> gl.tensor:
    """Returns the first of this lane's two channels of a finished head. The second is 8 above it."""
    return (lane_index() & 3) * 16 + (lane_index() >> 2)


@gluon.jit
def load_gates(head: gl.tensor, task: Task, buffers: WindowBuffers, plan: WindowPlan) -> Registers:
    gates = head_of(task.token, (GROUP + 2) * plan.kv_heads + task.kv_head * GROUP + head, buffers, plan)
    return [load_global_half(gates + _output_channel() + 8 * i, head < GROUP) for i in indices(2)]


@gluon.jit
def _weighted_rows(inbox: gl.tensor, weights: gl.tensor, PARTS: gl.constexpr) -> Registers:
    """Sums the inbox's weighted rows.

    Lane l gives the FP16 weights of parts 2l and 2l + 1. Lane 4g + t gets channel g of every eight.
    """
    sums = [zero_registers(4) for _ in indices(4)]
    row = lane_index() & 7 | lane_index() >> 4 << 3
    vector = lane_index() >> 3 & 1
    for first in gl.static_range(0, PARTS, 16):
        a = [ldmatrix(inbox + first * SUMS_BYTES + swizzle_128b(row, 2 * c + vector), True) for c in indices(4)]
        b0, b1 = [shuffle(weights, first // 2 + 4 * i + (lane_index() & 3)) for i in indices(2)]
        sums = [mma(sums[c], a[c], b0, b1, "f16") for c in indices(4)]
    return [sums[i // 2][i % 2 * 2] for i in indices(8)]


@gluon.jit
def finish_head(
    head: gl.tensor, gates: Registers, value_scale: gl.tensor, task: Task, buffers: WindowBuffers, plan: WindowPlan
) -> None:
    """Merges the head's parts in a fixed order, then normalises and gates."""
    PARTS: gl.constexpr = plan.ctas * plan.warps
    gl.static_assert(PARTS == 32 or PARTS == 64, "a lane weighs two parts")
    inbox = _inbox_of(head, plan)
    gates = [fast_sigmoid(as_float(gate << 16)) for gate in gates]
    # The norm cancels the weights' total and the values' scale, but for their share in its epsilon.
    epsilon = fast_reciprocal(value_scale * value_scale) * HEAD_NORM_EPSILON
    mbarrier_wait(shared_base(), 0)
    pair = [as_float(word) for word in load_shared(inbox + PARTS * SUMS_BYTES + 2 * lane_index() % PARTS * 8, 4)]
    row_max = warp_reduce_max(gl.maximum(pair[0], pair[2]))
    weights = fast_exp2(pair[0] - row_max), fast_exp2(pair[2] - row_max)
    sums = _weighted_rows(inbox, pack_fp16(weights[0], weights[1]), PARTS)
    total = warp_reduce_sum(weights[0] * pair[1] + weights[1] * pair[3], 5 if PARTS == 64 else 4)
    squares = sum_of_squares(sums)
    for bit in gl.static_range(2, 5):
        squares += shuffle_xor(squares, 1 << bit)
    factor = gl.rsqrt(squares * (1 / HEAD_DIM) + epsilon * total * total)
    sums = [gl.where(lane_index() & 2 == 0, sums[i], sums[4 + i]) for i in indices(4)]
    out = buffers.out + (((task.token * plan.kv_heads + task.kv_head) * GROUP + head) * HEAD_DIM + _output_channel())
    for i in gl.static_range(2):
        result = gl.where(lane_index() & 1 == 0, sums[i], sums[2 + i]) * gates[i] * factor
        store_global_half(out + 8 * i, pack_bf16(result, result))
