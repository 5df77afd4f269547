"""Merges the splits' parts in a fixed order, then normalises and gates. Eight lanes hold one head."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.paged.plan import (
    KV_HEADS,
    MMA_BARRIER,
    MMA_THREADS,
    NEW_ROWS,
    Q_HEADS,
    QKV_WIDTH,
    QUERIES,
    PagedBuffers,
    PagedPlan,
    Shares,
    slots_of,
)
from muse_kernels.attention.problem import HEAD_DIM, HEAD_NORM_EPSILON, NO_SCORE, PART_WORDS
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import collect_words, load_global, load_shared, shared_base, store_global, store_shared
from muse_kernels.hopper.numbers import (
    fast_exp2,
    fast_reciprocal,
    fast_sigmoid,
    pack_bf16,
    sum_of_squares,
    unpack_bf16,
    unpack_fp16,
)
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    as_word,
    bar_sync,
    lane_index,
    no_unroll,
    shuffle_xor,
    thread_index,
    warp_index,
    warp_reduce_sum,
    zero_registers,
)

NO_PART = gl.constexpr(2 * NO_SCORE.value)  # below even a split that had no keys


class Merged(NamedTuple):
    reference: gl.tensor
    sums: Registers  # eight channels, then the weights' total


@gluon.jit
def _merged(parts: Registers) -> Merged:
    reference = parts[0].reference
    for i in gl.static_range(1, len(parts)):
        reference = gl.maximum(reference, parts[i].reference)
    sums = zero_registers(9)
    for i in gl.static_range(len(parts)):
        weight = fast_exp2(parts[i].reference - reference)
        sums = [sums[c] + weight * parts[i].sums[c] for c in indices(9)]
    return Merged(reference, sums)


@gluon.jit
def _merged_over_warp(part: Merged) -> Merged:
    reference = gl.maximum(part.reference, shuffle_xor(part.reference, 8))
    reference = gl.maximum(reference, shuffle_xor(reference, 16))
    sums = [value * fast_exp2(part.reference - reference) for value in part.sums]
    sums = [value + shuffle_xor(value, 8) for value in sums]
    return Merged(reference, [value + shuffle_xor(value, 16) for value in sums])


@gluon.jit
def _load_part(address: gl.tensor) -> Merged:
    words = load_shared(address, 4) + load_shared(address + 16, 4) + load_shared(address + 32, 2)
    return Merged(as_float(words[9]), [as_float(words[c]) for c in indices(9)])


@gluon.jit
def _merged_over_cta(part: Merged) -> Merged:
    """Of each warp's part. Only the first warp gets the result."""
    PART_BYTES: gl.constexpr = 48
    gl.static_assert(MMA_THREADS // 4 * PART_BYTES <= NEW_ROWS - QUERIES, "the parts take the queries' place")
    parts, words = shared_base() + QUERIES, [as_word(value) for value in part.sums + (part.reference,)]
    own = parts + ((thread_index() >> 5) * 8 + lane_index()) * PART_BYTES
    bar_sync(MMA_BARRIER, MMA_THREADS)
    for first in gl.static_range(0, 10, 4):
        store_shared(own + 4 * first, [words[first + i] for i in indices(min(4, 10 - first))], lane_index() < 8)
    bar_sync(MMA_BARRIER, MMA_THREADS)
    if thread_index() < 32:
        part = _merged_over_warp(
            _merged([_load_part(parts + (32 * i + lane_index()) * PART_BYTES) for i in indices(4)])
        )
    return part


@gluon.jit
def _collect_parts(
    head: gl.tensor, first_slot: gl.tensor, slots: gl.tensor, buffers: PagedBuffers, plan: PagedPlan
) -> Merged:
    """This group's share of the parts of a request's `head`, which counts over its new tokens too."""
    merged = Merged(gl.to_tensor(NO_PART), zero_registers(9))
    for first in range(0, slots, plan.spread * plan.loads):
        no_unroll()
        numbers = [first + i * plan.spread + (thread_index() >> 3 & plan.spread - 1) for i in indices(plan.loads)]
        heads = [(first_slot + number) * (plan.q_len * Q_HEADS) + head for number in numbers]
        wanted = [number < slots for number in numbers]
        mailboxes = [buffers.parts + (at * PART_WORDS + (lane_index() & 7) * 4) for at in heads]
        mailboxes += [buffers.lse + at for at in heads]
        words = collect_words(mailboxes, wanted + wanted, [4 if i < plan.loads else 1 for i in indices(2 * plan.loads)])
        lse = [gl.where(wanted[i], as_float(words[plan.loads + i][0]), NO_PART) for i in indices(plan.loads)]
        parts = [Merged(lse[i], unpack_fp16(words[i]) + (gl.to_tensor(1.0),)) for i in indices(plan.loads)]
        IS_ONLY_ROUND: gl.constexpr = plan.splits > 0 and plan.splits <= plan.spread * plan.loads
        merged = _merged([parts[i] if i < plan.loads else merged for i in indices(plan.loads + 1 - IS_ONLY_ROUND)])
    return merged


@gluon.jit
def _finish_head(row: gl.tensor, shares: Shares, buffers: PagedBuffers, plan: PagedPlan) -> None:
    """`row` counts heads over all tokens."""
    token, head, lane = row >> 4, row & Q_HEADS - 1, lane_index() & 7
    # Undoes the order of `_post_part` and the producers' swap of the second KV head's vectors.
    channels = [((lane & 1) * 4 + (i ^ head >> 3)) * 8 + (lane >> 1) * 2 for i in indices(4)]
    gate_row = buffers.qkv + (token * QKV_WIDTH + (Q_HEADS + 2 * KV_HEADS + head) * HEAD_DIM)
    gates = [load_global(gate_row + channel, True, (0,))[0] for channel in channels]
    value_scale = load_global(buffers.cache.value_scale, True, (0,))[0]

    first_slot, slots = slots_of(token // plan.q_len, shares, plan)
    merged = _collect_parts(row & plan.q_len * Q_HEADS - 1, first_slot, slots, buffers, plan)
    if plan.spread > 1:
        merged = _merged_over_warp(merged)
    if plan.spread > 4:
        merged = _merged_over_cta(merged)

    attended = [merged.sums[c] * (as_float(value_scale) * fast_reciprocal(merged.sums[8])) for c in indices(8)]
    factor = gl.rsqrt(warp_reduce_sum(sum_of_squares(attended), 3) * (1 / HEAD_DIM) + HEAD_NORM_EPSILON)
    gates = unpack_bf16(gates)
    gated = [attended[c] * factor * fast_sigmoid(gates[c]) for c in indices(8)]
    for i in gl.static_range(4):
        word, is_first_group = pack_bf16(gated[2 * i], gated[2 * i + 1]), thread_index() >> 3 & plan.spread - 1 == 0
        store_global(buffers.out + (row * HEAD_DIM + channels[i]), (word,), is_first_group)


@gluon.jit
def finish_heads(shares: Shares, buffers: PagedBuffers, plan: PagedPlan) -> None:
    """Heads go to the last CTAs first, which in a small batch have no keys and are already waiting."""
    ctas, rows = gl.num_programs(0), buffers.requests * plan.q_len * Q_HEADS
    task, tasks_at_once = ctas - 1 - gl.program_id(0), ctas
    if plan.spread <= 4:
        task, tasks_at_once = task + warp_index() * ctas, ctas * (MMA_THREADS // 32)
    ROWS_PER_TASK: gl.constexpr = 4 if plan.spread == 1 else 1
    for first in range(task * ROWS_PER_TASK, rows, tasks_at_once * ROWS_PER_TASK):
        no_unroll()
        _finish_head(first + (lane_index() >> 3 & ROWS_PER_TASK - 1), shares, buffers, plan)
