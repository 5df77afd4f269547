"""Collects the splits' parts of each row, merges them, and stores the result. A row is one head of one token."""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.gating import gates_of, load_gating, store_gated_rows
from muse_kernels.attention.inbox import inbox_bytes, merge_received_parts, most_owned_rows, owned_rows
from muse_kernels.attention.parts import (
    NO_PART,
    PART_PITCH,
    Sums,
    merge_stored_parts,
    merged,
    merged_by_warp,
    part_channel,
    store_part,
    stored_part,
)
from muse_kernels.attention.problem import PART_WORDS
from muse_kernels.attention.splits import Q_HEADS, Shares, SplitBuffers, SplitPlan, cta_request, slots_of
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.mailbox import collect_words
from muse_kernels.hopper.memory import prefetch_l2
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    bar_sync,
    lane_index,
    no_unroll,
    thread_index,
    zero_registers,
)

COMBINE_BARRIER = gl.constexpr(8)
MOST_WARP_LOADS = 4


class Combining(NamedTuple):
    warps: gl.constexpr  # in a CTA
    rows: gl.constexpr  # A warp takes this many at once. With 0, a whole CTA takes one row.
    loads: gl.constexpr  # from a mailbox. A warp waits for this many at once for each row, and a load has four parts.
    shared_bytes: gl.constexpr  # for the inbox, or for a part from each warp


def plan_combining(requests: int, split: SplitPlan, ctas: int, warps: int) -> Combining:
    if split.is_cluster:
        return Combining(warps, rows=4, loads=0, shared_bytes=inbox_bytes(split))
    rows = requests * split.q_len * Q_HEADS.value
    loads = triton.cdiv(split.splits or ctas // requests + 2, 4)  # a longer request than that takes several rounds
    if split.splits and loads > MOST_WARP_LOADS and rows <= ctas:
        return Combining(warps, rows=0, loads=triton.cdiv(loads, warps), shared_bytes=warps * PART_PITCH.value)
    return Combining(warps, rows=1 if rows <= ctas * warps else 2, loads=min(loads, MOST_WARP_LOADS), shared_bytes=0)


@gluon.jit
def _first_owned_row(plan: SplitPlan) -> gl.tensor:
    return cta_request(plan) * (plan.q_len * Q_HEADS) + owned_rows(plan)[0]


@gluon.jit
def prefetch_gating(buffers: SplitBuffers, plan: SplitPlan) -> None:
    """In a cluster, the parts arrive too soon to hide a load from memory behind them."""
    if plan.is_cluster:
        prefetch_l2(gates_of(_first_owned_row(plan) + thread_index(), buffers), thread_index() < owned_rows(plan)[1])
        prefetch_l2(buffers.cache.value_scale, thread_index() == 0)


@gluon.jit
def _combine_in_cluster(
    warp: gl.tensor, inbox: gl.tensor, buffers: SplitBuffers, plan: SplitPlan, combining: Combining
) -> None:
    """Lane g of a row's eight has the channels 16t + 2g and the next, for each t."""
    gl.static_assert(combining.rows * combining.warps >= most_owned_rows(plan.q_len, plan.splits))
    count = owned_rows(plan)[1]
    place = combining.rows * warp + (lane_index() >> 3)
    channels = [2 * (lane_index() & 7) + 16 * t for t in indices(4)]
    gating = load_gating(_first_owned_row(plan) + place, channels, place < count, buffers)
    bar_sync(COMBINE_BARRIER, 32 * combining.warps)  # for the CTA's own parts
    if combining.rows * warp < count:
        sums = merge_received_parts(inbox, gl.minimum(place, count - 1), plan)
        store_gated_rows((sums,), (gating,), place < count, buffers)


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
        merged_by_warp([words[row * LOADS + i] for i in indices(LOADS)], [lse[row * LOADS + i] for i in indices(LOADS)])
        for row in indices(ROWS)
    ]


@gluon.jit
def _combine_in_warp(
    row: gl.tensor, shares: Shares, buffers: SplitBuffers, plan: SplitPlan, combining: Combining
) -> None:
    HEADS: gl.constexpr = plan.q_len * Q_HEADS
    gatings = [load_gating(row + i, (part_channel(),), True, buffers) for i in indices(combining.rows)]
    first_slot, slots = slots_of(row // HEADS, shares, plan)
    first = first_slot * HEADS + (row & HEADS - 1)
    if plan.splits > 0 and plan.splits <= 4 * combining.loads:
        sums = _collect_round(first, slots, buffers, plan, combining.rows, combining.loads)
    else:
        sums = [Sums(gl.to_tensor(NO_PART), gl.to_tensor(0.0), zero_registers(2)) for _ in gatings]
        for done in range(0, slots, 4 * combining.loads):
            no_unroll()
            parts = _collect_round(first + done * HEADS, slots - done, buffers, plan, combining.rows, combining.loads)
            sums = [merged((sums[i], parts[i])) for i in indices(combining.rows)]
    store_gated_rows(sums, gatings, True, buffers)


@gluon.jit
def _combine_in_cta(
    row: gl.tensor, warp: gl.tensor, table: gl.tensor, buffers: SplitBuffers, plan: SplitPlan, combining: Combining
) -> None:
    HEADS: gl.constexpr = plan.q_len * Q_HEADS
    gl.static_assert(plan.splits > 0 and plan.splits <= 4 * combining.loads * combining.warps, "there is one round")
    gating = load_gating(row, (part_channel(),), warp == 0, buffers)
    done = warp * (4 * combining.loads)
    first = (row // HEADS * plan.splits + done) * HEADS + (row & HEADS - 1)
    sums = _collect_round(first, plan.splits - done, buffers, plan, 1, combining.loads)[0]
    store_part(stored_part(table, warp, PART_PITCH), sums, lane_index())
    bar_sync(COMBINE_BARRIER, 32 * combining.warps)
    if warp == 0:
        store_gated_rows((merge_stored_parts(table, combining.warps, PART_PITCH),), (gating,), True, buffers)


@gluon.jit
def combine_splits(
    shares: Shares, warp: gl.tensor, area: gl.tensor, buffers: SplitBuffers, plan: SplitPlan, combining: Combining
) -> None:
    """`area` is the address of the combining's shared memory.

    A mailbox's rows go to the last CTAs first, which in a small batch have no keys and are already waiting.
    """
    ctas = gl.num_programs(0)
    rows = buffers.requests * plan.q_len * Q_HEADS
    place = ctas - 1 - gl.program_id(0)
    if plan.is_cluster:
        _combine_in_cluster(warp, area, buffers, plan, combining)
    elif combining.rows:
        for row in range((place + warp * ctas) * combining.rows, rows, ctas * (combining.warps * combining.rows)):
            no_unroll()
            _combine_in_warp(row, shares, buffers, plan, combining)
    elif place < rows:
        _combine_in_cta(place, warp, area, buffers, plan, combining)
