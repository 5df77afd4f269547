"""From the warps' partial results to the output, through the cluster's shared memory.

Query head h belongs to warp h // ctas of CTA h % ctas. Its inbox has a row of 64 FP16 sums from
every warp of the cluster, and then each one's largest score and total weight.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.problem import GROUP, HEAD_DIM, HEAD_NORM_EPSILON
from muse_kernels.attention.window.plan import Task, WindowBuffers, WindowPlan, head_of
from muse_kernels.hopper.barriers import arrive_expect_tx, mbarrier_init, mbarrier_wait
from muse_kernels.hopper.clusters import cluster_wait, st_async
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import ldmatrix, load_global, load_shared, shared_base, store_global
from muse_kernels.hopper.mma import mma
from muse_kernels.hopper.numbers import fast_exp2, fast_reciprocal, fast_sigmoid, pack_bf16, pack_fp16, unpack_bf16
from muse_kernels.hopper.reductions import warp_reduce_max
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    as_word,
    lane_index,
    shuffle,
    shuffle_xor,
    thread_index,
    zero_registers,
)
from muse_kernels.hopper.wgmma import swizzle_128b

ROW_BYTES, PART_BYTES = gl.constexpr(128), gl.constexpr(128 + 8)
INBOXES = gl.constexpr(128)  # after the barrier


@gluon.constexpr_function
def window_shared_bytes(warps: int, ctas: int) -> int:
    return INBOXES.value + max(GROUP.value, ctas) * warps * PART_BYTES.value


@gluon.jit
def _inbox_of(head: gl.tensor, plan: WindowPlan) -> gl.tensor:
    return shared_base() + INBOXES + head // plan.ctas * (plan.ctas * plan.warps * PART_BYTES)


@gluon.jit
def open_inboxes(plan: WindowPlan) -> None:
    mbarrier_init(shared_base(), 1, thread_index() == 0)
    arrive_expect_tx(shared_base(), window_shared_bytes(plan.warps, plan.ctas) - INBOXES, thread_index() == 0)


@gluon.jit
def send_part(
    sums: Registers, row_max: gl.tensor, total: gl.tensor, warp: gl.tensor, task: Task, plan: WindowPlan
) -> None:
    """Lane 4g + t has head g's `row_max` and `total`, and the sums of channels 8g to 8g + 7 for heads 2t and 2t + 1."""
    part, g, t = task.rank * plan.warps + warp, lane_index() >> 2, lane_index() & 3
    cluster_wait()
    weights = _inbox_of(g, plan) + plan.ctas * plan.warps * ROW_BYTES + 8 * part
    st_async(g % plan.ctas, weights, (as_word(row_max), as_word(total)), shared_base(), t == 0)
    for i in gl.static_range(2):
        head, words = 2 * t + i, [pack_fp16(channels[i], channels[2 + i]) for channels in sums]
        st_async(head % plan.ctas, _inbox_of(head, plan) + swizzle_128b(part, g), words, shared_base(), True)


@gluon.jit
def load_gates(head: gl.tensor, task: Task, buffers: WindowBuffers, plan: WindowPlan) -> gl.tensor:
    gates = head_of(task.token, (GROUP + 2) * plan.kv_heads + task.kv_head * GROUP + head, buffers, plan)
    return load_global(gates + 2 * lane_index(), head < GROUP, (0,))[0]


@gluon.jit
def _weighted_rows(inbox: gl.tensor, weights: Registers) -> Registers:
    """Lane l gives the weights of parts 2l and 2l + 1 of every 64, and gets channels 2l and 2l + 1."""
    sums = [zero_registers(4) for _ in indices(8)]
    for first in gl.static_range(0, 32 * len(weights), 32):
        pairs = [shuffle(weights[first // 32], first // 2 % 32 + 4 * i + (lane_index() & 3)) for i in indices(4)]
        rows = [ldmatrix(inbox + swizzle_128b(first + lane_index(), vector), True) for vector in indices(8)]
        for i in gl.static_range(0, 4, 2):
            a = (pairs[i], 0, pairs[i + 1], 0)
            sums = [mma(sums[c], a, rows[c][i], rows[c][i + 1], "f16") for c in indices(8)]
    # Every row g of the product is the same, so lane 4g + t keeps vector g.
    for bit in gl.static_range(3):
        is_upper = lane_index() >> 2 + bit & 1 == 1
        sums = [
            [gl.where(is_upper, sums[2 * c + 1][i], sums[2 * c][i]) for i in indices(2)]
            for c in indices(len(sums) // 2)
        ]
    return sums[0]


@gluon.jit
def finish_head(
    head: gl.tensor, gates: gl.tensor, value_scale: gl.tensor, task: Task, buffers: WindowBuffers, plan: WindowPlan
) -> None:
    """Merges the head's parts in a fixed order, then normalises and gates."""
    PARTS: gl.constexpr = plan.ctas * plan.warps
    inbox, gates = _inbox_of(head, plan), [fast_sigmoid(gate) for gate in unpack_bf16((gates,))]
    mbarrier_wait(shared_base(), 0)
    places = [inbox + PARTS * ROW_BYTES + (64 * i + 2 * lane_index()) % PARTS * 8 for i in indices((PARTS + 63) // 64)]
    pairs = [[as_float(word) for word in load_shared(place, 4)] for place in places]
    row_max = gl.maximum(
        gl.maximum(pairs[0][0], pairs[0][2]), gl.maximum(pairs[len(pairs) - 1][0], pairs[len(pairs) - 1][2])
    )
    row_max = warp_reduce_max(row_max)
    weights = [(fast_exp2(pair[0] - row_max), fast_exp2(pair[2] - row_max)) for pair in pairs]
    total = 0.0
    for i in gl.static_range(len(pairs)):
        total += weights[i][0] * pairs[i][1] + weights[i][1] * pairs[i][3]
    packed = [pack_fp16(weights[i // 2][0], weights[i // 2][1]) for i in indices(PARTS // 32)]
    low, high = _weighted_rows(inbox, packed)
    squares = low * low + high * high
    for bit in gl.static_range(5):  # the two sums together, as their shuffles are slow
        squares += shuffle_xor(squares, 1 << bit)
        if 2 << bit < PARTS:
            total += shuffle_xor(total, 1 << bit)
    scale = value_scale * fast_reciprocal(total)
    factor = scale * gl.rsqrt(squares * scale * scale * (1 / HEAD_DIM) + HEAD_NORM_EPSILON)
    out = buffers.out + (((task.token * plan.kv_heads + task.kv_head) * GROUP + head) * HEAD_DIM + 2 * lane_index())
    store_global(out, (pack_bf16(low * factor * gates[0], high * factor * gates[1]),), True)
