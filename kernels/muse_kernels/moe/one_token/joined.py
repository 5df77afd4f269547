"""The experts of a single token where they have no post-norm, in one launch with no queue.

Without a norm, the token's down projections are one product, whose K is all its routes' inner widths joined. So a CTA
makes whole N tiles of the output, and all its warps have work however narrow the experts are. Before that the N tiles
of the gate and up are dealt out in turn, and their activations pass between the CTAs through a mailbox.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import arrive_expect_tx
from muse_kernels.hopper.compile_time import compile_time, indices
from muse_kernels.hopper.copies import cp_async_bulk
from muse_kernels.hopper.launch import grid_dependency_sync, launch_kernel
from muse_kernels.hopper.mailbox import are_posted, post_words
from muse_kernels.hopper.memory import (
    keep_shared,
    load_global,
    prefetch_l2,
    reserve_shared,
    shared_base,
    store_global,
    store_shared,
)
from muse_kernels.hopper.numbers import pack_pair
from muse_kernels.hopper.reductions import reduce_scatter
from muse_kernels.hopper.scratch import zeroed_scratch
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    as_word,
    atomic_inc,
    bar_sync,
    lane_index,
    no_unroll,
    shuffle,
    sync_warp,
    thread_index,
    warp_index,
    zero_registers,
)
from muse_kernels.moe.layout import (
    BASES_BYTES,
    TILE_N,
    UNIT_K,
    first_unit,
    load_bases,
    n_tile_bytes,
    stored_header,
)
from muse_kernels.moe.one_token.activations import load_activations, own_channel
from muse_kernels.moe.one_token.joined_plan import JoinedBuffers, JoinedPlan, Turns, warp_turns
from muse_kernels.moe.one_token.plan import ONE_TOKEN_WARPS
from muse_kernels.moe.one_token.ring import open_ring, ring_slot, wait_unit
from muse_kernels.moe.one_token.sums import is_last_to_store, n_tile_sums
from muse_kernels.moe.problem import Routes
from muse_kernels.moe.stream.epilogue import activated_words, load_row_terms
from muse_kernels.moe.stream.routes import load_slots
from muse_kernels.moe.stream.single_route import add_unit, has_activations, raised, unraised
from muse_kernels.moe.stream.weights import StreamExperts

JOINED_BARRIER = gl.constexpr(8)


@gluon.jit
def _has_turn(mask: gl.tensor, turn: gl.tensor) -> gl.tensor:
    return (mask >> turn) & 1 != 0


@gluon.jit
def _headers(experts: gl.tensor, turns: Turns, buffers: JoinedBuffers, plan: JoinedPlan) -> gl.tensor:
    is_down = lane_index() >= turns.ups
    number = experts * (gl.where(is_down, plan.hidden, plan.up_rows) // TILE_N) + turns.n_tile
    size = gl.where(
        is_down,
        n_tile_bytes(plan.inner, plan.form.scale_bytes),
        n_tile_bytes(plan.padded_hidden, plan.form.scale_bytes),
    )
    header = gl.where(is_down, buffers.down.packed, buffers.gate_up.packed) + number.to(gl.int64) * size
    return stored_header(header, is_down, experts, turns.n_tile, plan)


@gluon.jit
def _request_turn(turn: gl.tensor, headers: gl.tensor, turns: Turns, warp: gl.tensor, plan: JoinedPlan) -> None:
    """Requests a turn's weights, from the lane that stands for it. An empty turn takes a slot too."""
    sync_warp()
    if lane_index() == turn:
        slot, full = ring_slot(turn, warp, plan)
        exists = _has_turn(turns.existing, turn)
        unit = first_unit(headers, turn >= turns.ups, plan) + turns.unit * plan.unit_bytes
        arrive_expect_tx(full, gl.where(exists, plan.slot_bytes, 0), True)
        cp_async_bulk(slot, unit, plan.unit_bytes, full, exists, False)
        cp_async_bulk(slot + plan.unit_bytes, headers, BASES_BYTES, full, exists, False)
    sync_warp()


class Operand(NamedTuple):
    """A turn's activations."""

    unit: gl.tensor  # counted through all the rows, where they are in the mailbox
    is_wanted: gl.tensor  # by this lane. The others keep zeros, and so do those of the padding.
    words: Registers


@gluon.jit
def _load_operand(turn: gl.tensor, unit: gl.tensor, turns: Turns, buffers: JoinedBuffers, plan: JoinedPlan) -> Operand:
    is_down, is_wanted = turn >= turns.ups, _has_turn(turns.existing, turn) & has_activations()
    if plan.lead:
        is_wanted &= ~is_down | (own_channel(unit % (plan.inner // UNIT_K)) >= plan.lead)
    if plan.hidden < plan.padded_hidden:
        is_wanted &= is_down | (own_channel(unit) < plan.hidden)
    zeros = [gl.to_tensor(0) for _ in indices(8)]
    return Operand(unit, is_wanted, load_activations(gl.where(is_down, buffers.h, buffers.x), unit, is_wanted, zeros))


@gluon.jit
def _load_terms(
    turn: gl.tensor, experts: gl.tensor, turns: Turns, buffers: JoinedBuffers, plan: JoinedPlan
) -> Registers:
    terms: Registers = ()
    if buffers.down.row_terms is not None:
        expert, quad = shuffle(experts, turn), shuffle(turns.n_tile, turn) * (TILE_N // 4) + (lane_index() >> 2)
        terms = load_row_terms(
            expert, turn >= turns.ups, quad, buffers.gate_up, buffers.down, plan.hidden, plan.up_rows
        )
    return terms


@gluon.jit
def _with_terms(sums: Registers, terms: Registers, turn: gl.tensor, shares: gl.tensor, turns: Turns) -> Registers:
    """Applies the rows' terms. Only one of all the lanes and warps whose sums will be added adds the bias."""
    if len(terms) > 0:
        share = as_float(shuffle(as_word(gl.where(turns.unit == 0, shares, 0.0)), turn))
        share = gl.where(lane_index() & 3 == 0, share, 0.0)
        sums = [sums[i] * as_float(terms[2 * i]) + share * as_float(terms[2 * i + 1]) for i in indices(4)]
    return sums


@gluon.jit
def _depart(buffers: JoinedBuffers, plan: JoinedPlan) -> None:
    """The last CTA to have read the mailbox clears it."""
    WORDS: gl.constexpr = plan.top_k * plan.inner // 2
    if atomic_inc(buffers.h + WORDS, "relaxed") == min(plan.ctas, plan.hidden // TILE_N) - 1:
        for word in range(4 * lane_index(), WORDS + 4, 128):
            no_unroll()
            store_global(buffers.h + word, (0, 0, 0, 0), True)


@gluon.jit
def _finish_n_tile(sums: Registers, turn: gl.tensor, turns: Turns, buffers: JoinedBuffers, plan: JoinedPlan) -> None:
    quad, stores = shuffle(turns.n_tile, turn) * (TILE_N // 4) + (lane_index() >> 2), lane_index() & 3 == 0
    if turn >= turns.ups:
        store_global(
            buffers.out + 4 * quad,
            [pack_pair(sums[2 * i], sums[2 * i + 1], plan.form.element) for i in indices(2)],
            stores,
        )
        if turn == turns.count - 1:
            _depart(buffers, plan)
    else:
        words = activated_words(sums, plan.activation, plan.form.element)
        post_words(buffers.h + (shuffle(turns.row, turn) * (plan.inner // 2) + len(words) * quad), words, stores)


@gluon.jit
def _take_turns(ids: gl.tensor, weights: gl.tensor, warp: gl.tensor, buffers: JoinedBuffers, plan: JoinedPlan) -> None:
    turns = warp_turns(ids, warp, plan)
    experts, are_down = shuffle(ids, turns.slot), lane_index() >= turns.ups
    headers = _headers(experts, turns, buffers, plan)
    for turn in range(gl.minimum(turns.count, plan.slots)):
        no_unroll()
        _request_turn(turn, headers, turns, warp, plan)
    units = turns.unit + gl.where(are_down, turns.row * (plan.inner // UNIT_K), 0)
    following = _load_operand(gl.to_tensor(0), shuffle(units, 0), turns, buffers, plan)
    factors = gl.where(are_down, buffers.down.factors, buffers.gate_up.factors) + experts
    factors = as_float(load_global(factors, _has_turn(turns.existing, lane_index()), (0,))[0])
    shares = gl.where(are_down, as_float(shuffle(weights, turns.slot)), 1.0)
    factors = as_word(unraised(factors * shares, plan.form))

    total, finished = zero_registers(4), 0
    for turn in range(turns.count):
        no_unroll()
        operand = following
        while (turn >= turns.ups) & ~are_posted(operand.words, operand.is_wanted):
            operand = _load_operand(turn, operand.unit, turns, buffers, plan)
        if turn + 1 < turns.count:
            following = _load_operand(turn + 1, shuffle(units, turn + 1), turns, buffers, plan)
        if _has_turn(turns.existing, turn):
            terms, slot = _load_terms(turn, experts, turns, buffers, plan), wait_unit(turn, warp, plan)
            bases, factor = load_bases(slot + plan.unit_bytes), as_float(shuffle(factors, turn))
            sums = add_unit(zero_registers(4), slot, raised(operand.words, plan.form), bases, plan.form)
            sums = _with_terms([value * factor for value in sums], terms, turn, shares, turns)
            total = [total[i] + sums[i] for i in indices(4)]
        if turn + plan.slots < turns.count:
            _request_turn(turn + plan.slots, headers, turns, warp, plan)
        if _has_turn(turns.last, turn):
            if is_last_to_store(reduce_scatter(total), finished, warp, plan):
                _finish_n_tile(n_tile_sums(finished, plan), turn, turns, buffers, plan)
            total, finished = zero_registers(4), finished + 1


@gluon.jit
def _joined_kernel(buffers: JoinedBuffers, plan: JoinedPlan) -> None:
    gl.static_assert(gl.num_warps() == ONE_TOKEN_WARPS)
    shared, warp = reserve_shared(plan.shared_bytes), warp_index()
    open_ring(warp, plan)
    store_shared(shared_base() + plan.arrivals + 4 * thread_index(), (0,), thread_index() < plan.most_n_tiles)
    grid_dependency_sync()
    ids, weights = load_slots(buffers.routes.ids, plan.top_k), load_slots(buffers.routes.weights, plan.top_k)
    prefetch_l2(buffers.x + 32 * (gl.program_id(0) % (plan.hidden // 64)), thread_index() == 0)
    bar_sync(JOINED_BARRIER, 32 * ONE_TOKEN_WARPS)
    _take_turns(ids, weights, warp, buffers, plan)
    keep_shared(shared)


def joined_experts(x: torch.Tensor, routes: Routes, weights: StreamExperts, plan: JoinedPlan) -> torch.Tensor:
    h, out = zeroed_scratch(plan.top_k * plan.inner // 2 + 4, x.device), torch.empty_like(x)
    buffers = JoinedBuffers(x.view(torch.int32), routes, weights.gate_up, weights.down, h, out)
    launch_kernel(
        _joined_kernel, (plan.ctas,), buffers, compile_time(plan), num_warps=ONE_TOKEN_WARPS.value, maxnreg=128
    )
    return out
