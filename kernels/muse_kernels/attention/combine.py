"""Combines the splits' parts from the mailbox, then normalises and gates. A row is one head of one token."""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.parts import (
    NO_PART,
    PART_PITCH,
    Part,
    merge_pair,
    merge_parts,
    merge_stored_parts,
    part_channel,
    store_part,
    stored_part,
)
from muse_kernels.attention.problem import HEAD_DIM, HEAD_NORM_EPSILON, PART_WORDS
from muse_kernels.attention.splits import KV_HEADS, Q_HEADS, QKV_WIDTH, Shares, SplitBuffers, SplitPlan, slots_of
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.mailbox import collect_words
from muse_kernels.hopper.memory import load_global, store_global
from muse_kernels.hopper.numbers import fast_sigmoid, pack_bf16, unpack_bf16
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    bar_sync,
    lane_index,
    no_unroll,
    thread_index,
    warp_reduce_sum,
)

COMBINE_BARRIER = gl.constexpr(8)
COMBINE_BYTES = gl.constexpr(16 * PART_PITCH)  # of shared memory
MOST_WARP_LOADS = 4


class Combining(NamedTuple):
    warps: gl.constexpr  # in a CTA
    rows: gl.constexpr  # A warp takes this many at once. With 0, a whole CTA takes one row.
    loads: gl.constexpr  # A warp waits for this many at once for each row. A load has four parts.


def plan_combining(requests: int, split: SplitPlan, ctas: int, warps: int) -> Combining:
    rows = requests * split.q_len * Q_HEADS.value
    loads = triton.cdiv(split.splits or ctas // requests + 2, 4)  # a longer request than that takes several rounds
    if split.splits and loads > MOST_WARP_LOADS and rows <= ctas:
        return Combining(warps, rows=0, loads=triton.cdiv(loads, warps))
    return Combining(warps, rows=1 if rows <= ctas * warps else 2, loads=min(loads, MOST_WARP_LOADS))


@gluon.jit
def open_slot(slot: gl.tensor, buffers: SplitBuffers, plan: SplitPlan, combining: Combining) -> None:
    """Writes zeros over the slot's zeros. That puts it in L2, where a poll would otherwise fetch it from memory."""
    HEADS: gl.constexpr = plan.q_len * Q_HEADS
    THREADS: gl.constexpr = 32 * combining.warps
    if plan.splits:  # long splits gain nothing by it
        store_global(buffers.lse + (slot * HEADS + thread_index()), (0,), thread_index() < HEADS)
        for first in gl.static_range(0, HEADS * PART_WORDS, 4 * THREADS):
            word = first + 4 * thread_index()
            store_global(buffers.parts + (slot * HEADS * PART_WORDS + word), (0, 0, 0, 0), word < HEADS * PART_WORDS)


@gluon.jit
def load_gating(row: gl.tensor, guard: gl.tensor, buffers: SplitBuffers) -> Registers:
    """Loads a word with this lane's two gates, and a word with the values' scale."""
    gl.static_assert(Q_HEADS == 1 << 4)
    gates = buffers.qkv + ((row >> 4) * QKV_WIDTH + (Q_HEADS + 2 * KV_HEADS + (row & Q_HEADS - 1)) * HEAD_DIM)
    return load_global(gates + part_channel(), guard, (0,)) + load_global(buffers.cache.value_scale, guard, (0,))


@gluon.jit
def store_rows(first_row: gl.tensor, parts: Registers, gatings: Registers, buffers: SplitBuffers) -> None:
    squares = [warp_reduce_sum(part.low * part.low + part.high * part.high, 5) for part in parts]
    for i in gl.static_range(len(parts)):
        gates = [fast_sigmoid(gate) for gate in unpack_bf16((gatings[i][0],))]
        scale = as_float(gatings[i][1])
        factor = gl.rsqrt(squares[i] * (scale * scale * (1 / HEAD_DIM)) + HEAD_NORM_EPSILON)
        word = pack_bf16(parts[i].low * (gates[0] * scale) * factor, parts[i].high * (gates[1] * scale) * factor)
        store_global(buffers.out + ((first_row + i) * HEAD_DIM + part_channel()), (word,), True)


@gluon.jit
def _collect_round(
    first: gl.tensor, count: gl.tensor, buffers: SplitBuffers, plan: SplitPlan, ROWS: gl.constexpr, LOADS: gl.constexpr
) -> Registers:
    """Merges up to `4 * LOADS` of the `count` parts that each row has, from entry `first` of the mailbox on."""
    ALL: gl.constexpr = ROWS * LOADS
    numbers = [i % LOADS * 4 + (lane_index() & 3) for i in indices(ALL)]
    entries = [first + numbers[i] * (plan.q_len * Q_HEADS) + i // LOADS for i in indices(ALL)]
    places = [buffers.parts + (entry * PART_WORDS + (lane_index() >> 2) * 4) for entry in entries]
    places += [buffers.lse + entry for entry in entries]
    wanted = [number < count for number in numbers]
    words = collect_words(places, wanted + wanted, [4 if i < ALL else 1 for i in indices(2 * ALL)])
    lse = [gl.where(wanted[i], as_float(words[ALL + i][0]), NO_PART) for i in indices(ALL)]
    return [
        merge_parts([words[row * LOADS + i] for i in indices(LOADS)], [lse[row * LOADS + i] for i in indices(LOADS)])
        for row in indices(ROWS)
    ]


@gluon.jit
def _combine_in_warp(
    row: gl.tensor, shares: Shares, buffers: SplitBuffers, plan: SplitPlan, combining: Combining
) -> None:
    HEADS: gl.constexpr = plan.q_len * Q_HEADS
    gatings = [load_gating(row + i, True, buffers) for i in indices(combining.rows)]
    first_slot, slots = slots_of(row // HEADS, shares, plan)
    first = first_slot * HEADS + (row & HEADS - 1)
    if plan.splits > 0 and plan.splits <= 4 * combining.loads:
        merged = _collect_round(first, slots, buffers, plan, combining.rows, combining.loads)
    else:
        merged = [Part(gl.to_tensor(0.0), gl.to_tensor(0.0), gl.to_tensor(NO_PART)) for _ in gatings]
        for done in range(0, slots, 4 * combining.loads):
            no_unroll()
            parts = _collect_round(first + done * HEADS, slots - done, buffers, plan, combining.rows, combining.loads)
            merged = [merge_pair(merged[i], parts[i]) for i in indices(combining.rows)]
    store_rows(row, merged, gatings, buffers)


@gluon.jit
def _combine_in_cta(
    row: gl.tensor, warp: gl.tensor, table: gl.tensor, buffers: SplitBuffers, plan: SplitPlan, combining: Combining
) -> None:
    HEADS: gl.constexpr = plan.q_len * Q_HEADS
    gl.static_assert(plan.splits > 0 and plan.splits <= 4 * combining.loads * combining.warps, "there is one round")
    gating = load_gating(row, warp == 0, buffers)
    done = warp * (4 * combining.loads)
    first = (row // HEADS * plan.splits + done) * HEADS + (row & HEADS - 1)
    part = _collect_round(first, plan.splits - done, buffers, plan, 1, combining.loads)[0]
    store_part(stored_part(table, warp, PART_PITCH), part)
    bar_sync(COMBINE_BARRIER, 32 * combining.warps)
    if warp == 0:
        store_rows(row, (merge_stored_parts(table, combining.warps, PART_PITCH),), (gating,), buffers)


@gluon.jit
def combine_splits(
    shares: Shares, warp: gl.tensor, table: gl.tensor, buffers: SplitBuffers, plan: SplitPlan, combining: Combining
) -> None:
    """Rows go to the last CTAs first, which in a small batch have no keys and are already waiting."""
    ctas = gl.num_programs(0)
    rows = buffers.requests * plan.q_len * Q_HEADS
    place = ctas - 1 - gl.program_id(0)
    if combining.rows:
        for row in range((place + warp * ctas) * combining.rows, rows, ctas * (combining.warps * combining.rows)):
            no_unroll()
            _combine_in_warp(row, shares, buffers, plan, combining)
    elif place < rows:
        _combine_in_cta(place, warp, table, buffers, plan, combining)
