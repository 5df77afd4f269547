"""The routed experts of a single token, in one launch with no queue.

A token's experts take a few microseconds each, so what counts is how soon the stream of weights starts, and how little
is left to do when it ends. The N tiles are dealt out to 128 CTAs in turn. A CTA's warps split K and never wait for one
another: each fetches its own units, and the last to finish an N tile adds their sums. Activations pass between CTAs
through a mailbox, and so do the experts' outputs, to one more CTA that finishes the token.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import compile_time, indices
from muse_kernels.hopper.launch import grid_dependency_sync, launch_kernel
from muse_kernels.hopper.mailbox import post_words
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
    bar_sync,
    lane_index,
    no_unroll,
    popc,
    shuffle,
    thread_index,
    warp_index,
    zero_registers,
)
from muse_kernels.moe.layout import TILE_N, load_bases
from muse_kernels.moe.one_token.activations import are_activations_posted, load_activations, own_channel
from muse_kernels.moe.one_token.plan import (
    MULTIPLYING_CTAS,
    ONE_TOKEN_WARPS,
    CtaNTiles,
    OneTokenBuffers,
    OneTokenPlan,
    cta_n_tiles,
    first_expert,
    has_unit,
    local_routes,
    plan_one_token,
)
from muse_kernels.moe.one_token.ring import (
    FIRST_UNITS,
    now_ns,
    open_ring,
    request_first_units,
    request_units,
    units_due,
    wait_unit,
)
from muse_kernels.moe.one_token.sums import is_last_to_store, n_tile_sums
from muse_kernels.moe.problem import Routes
from muse_kernels.moe.stream.epilogue import activated_words, load_row_terms, scaled_rows
from muse_kernels.moe.stream.routes import load_slots, route_weight
from muse_kernels.moe.stream.single_route import add_unit, raised, unraised
from muse_kernels.moe.stream.tokens import add_routes, collect_rows, load_gains, store_token, thread_vectors
from muse_kernels.moe.stream.weights import StreamExperts

TOKEN_BARRIER = gl.constexpr(8)


class RingProgress(NamedTuple):
    """How many units a warp has asked for, and how many it has taken out of its ring."""

    requested: gl.tensor
    consumed: gl.tensor


@gluon.jit
def _post_n_tile(
    n_tile: gl.tensor, factors: gl.tensor, n_tiles: CtaNTiles, buffers: OneTokenBuffers, plan: OneTokenPlan
) -> None:
    """Posts the N tile's activations or outputs."""
    is_down = n_tile >= n_tiles.ups
    expert = shuffle(n_tiles.expert, n_tile)
    row = shuffle(n_tiles.row, n_tile)
    quad = shuffle(n_tiles.in_matrix, n_tile) * (TILE_N // 4) + (lane_index() >> 2)
    terms = load_row_terms(expert, is_down, quad, buffers.gate_up, buffers.down, plan.hidden, plan.up_rows)
    sums = n_tile_sums(n_tile, plan)
    rows = scaled_rows(sums, unraised(as_float(shuffle(factors, n_tile)), plan.form), terms)
    if is_down:
        words = [pack_pair(rows[2 * strip], rows[2 * strip + 1], plan.form.element) for strip in indices(2)]
        post_words(buffers.y + (row * (plan.hidden // 2) + 2 * quad), words, lane_index() & 3 == 0)
    else:
        activations = raised(activated_words(rows, plan.activation, plan.form.element), plan.form)
        post_words(buffers.h + (row * (plan.inner // 2) + len(activations) * quad), activations, lane_index() & 3 == 0)


@gluon.jit
def _load_x(warp: gl.tensor, n_tiles: CtaNTiles, buffers: OneTokenBuffers, plan: OneTokenPlan) -> Registers:
    """Loads the warp's units of x, one for each turn.

    They are zero past the end of x. They are also zero in a CTA that starts on a down N tile, where zero means that no
    activation has been posted yet.
    """
    units = [turn * ONE_TOKEN_WARPS + warp for turn in indices(max(plan.up.turns, plan.down.turns))]
    zeros = [gl.to_tensor(0) for _ in indices(8)]
    channels = gl.where(n_tiles.ups > 0, plan.hidden, 0)
    return [load_activations(buffers.x, unit, own_channel(unit) < channels, zeros) for unit in units]


@gluon.jit
def _start_weights(
    mask: gl.tensor, ids: gl.tensor, warp: gl.tensor, buffers: OneTokenBuffers, plan: OneTokenPlan
) -> tuple[CtaNTiles, gl.tensor]:
    """Requests the warp's first units, and lists the CTA's N tiles. Returns the list and the number of units."""
    requested = request_first_units(first_expert(mask, ids, plan), warp, buffers, plan)
    n_tiles = cta_n_tiles(shuffle(mask, 0), ids, plan)
    if plan.up.n_tiles < MULTIPLYING_CTAS or plan.up.turns < FIRST_UNITS:  # the first expert has too few for all
        requested = request_units(requested, FIRST_UNITS, warp, n_tiles, buffers, plan)
    return n_tiles, requested


@gluon.jit
def _load_matrix_factors(n_tiles: CtaNTiles, buffers: OneTokenBuffers) -> gl.tensor:
    """Lane i loads the factor of the matrix that the CTA's N tile i belongs to."""
    factors = gl.where(lane_index() >= n_tiles.ups, buffers.down.factors, buffers.gate_up.factors)
    return load_global(factors + n_tiles.expert, n_tiles.expert >= 0, (0,))[0]


@gluon.jit
def _multiply_unit(
    sums: Registers,
    b: Registers,
    unit: gl.tensor,
    is_down: gl.tensor,
    h: gl.tensor,
    consumed: gl.tensor,
    warp: gl.tensor,
    plan: OneTokenPlan,
) -> tuple[Registers, Registers]:
    """Waits for a unit's activations and weights, and adds their product to `sums`. Also returns the activations."""
    if is_down & has_unit(unit, True, plan):
        while not are_activations_posted(b):
            b = load_activations(h, unit, True, b)
    slot = wait_unit(consumed, warp, plan)
    if has_unit(unit, is_down, plan):
        sums = add_unit(sums, slot, b, load_bases(slot + plan.unit_bytes), plan.form)
    return sums, b


@gluon.jit
def _sum_n_tile(
    n_tile: gl.tensor,
    operands: Registers,
    ring: RingProgress,
    started: gl.tensor,
    warp: gl.tensor,
    n_tiles: CtaNTiles,
    buffers: OneTokenBuffers,
    plan: OneTokenPlan,
) -> tuple[Registers, Registers, RingProgress]:
    """Takes the warp's turns at one N tile. `operands` has its activations for each turn.

    Returns the warp's sums, its operands for the next N tile, and the ring's new progress.
    """
    requested, consumed = ring
    is_down = n_tile >= n_tiles.ups
    is_next_down = (n_tile + 1 >= n_tiles.ups) & (n_tile + 1 < n_tiles.total)
    h, next_h = [buffers.h + shuffle(n_tiles.row, n_tile + i) * (plan.inner // 2) for i in indices(2)]
    sums = zero_registers(4)
    next_operands: Registers = ()
    for turn in gl.static_range(len(operands)):
        b = operands[turn]
        unit = turn * ONE_TOKEN_WARPS + warp
        if turn < min(plan.up.turns, plan.down.turns) or is_down == (turn < plan.down.turns):  # its matrix has the turn
            sums, b = _multiply_unit(sums, b, unit, is_down, h, consumed, warp, plan)
            consumed += 1
            requested = request_units(requested, units_due(consumed, started, plan), warp, n_tiles, buffers, plan)
        if turn < plan.down.turns:  # the next N tile's activations have most likely been posted by now
            b = load_activations(next_h, unit, is_next_down & has_unit(unit, True, plan), b)
        next_operands += (b,)
    return sums, next_operands, RingProgress(requested, consumed)


@gluon.jit
def _multiply_n_tiles(ids: gl.tensor, warp: gl.tensor, buffers: OneTokenBuffers, plan: OneTokenPlan) -> None:
    """Works through the CTA's N tiles. The warp that is the last to finish one posts its results."""
    mask = local_routes(ids, plan)
    started = now_ns()
    n_tiles, requested = _start_weights(mask, ids, warp, buffers, plan)
    if not plan.are_routes_ready:
        x = _load_x(warp, n_tiles, buffers, plan)
    factors = _load_matrix_factors(n_tiles, buffers)
    if plan.are_routes_ready:
        grid_dependency_sync()
        x = _load_x(warp, n_tiles, buffers, plan)
        started = now_ns() - FIRST_UNITS * plan.turn_ns  # the first units have arrived by now
        requested = request_units(requested, FIRST_UNITS + 1, warp, n_tiles, buffers, plan)

    operands = [raised(words, plan.form) for words in x]
    ring = RingProgress(requested, gl.to_tensor(0))
    for n_tile in range(n_tiles.total):
        no_unroll()
        sums, operands, ring = _sum_n_tile(n_tile, operands, ring, started, warp, n_tiles, buffers, plan)
        if is_last_to_store(reduce_scatter(sums), n_tile, warp, plan):
            _post_n_tile(n_tile, factors, n_tiles, buffers, plan)


@gluon.jit
def _finish_one_token(ids: gl.tensor, buffers: OneTokenBuffers, plan: OneTokenPlan) -> None:
    """Applies the post-norm to each expert's output as it comes, and adds it to the token's weighted sum."""
    grid_dependency_sync()
    weights = load_slots(buffers.routes.weights, plan.top_k)
    mask = local_routes(ids, plan)
    outputs = thread_vectors(32 * ONE_TOKEN_WARPS, plan.hidden)
    activations = thread_vectors(32 * ONE_TOKEN_WARPS, plan.inner)
    gains = load_gains(buffers.gain, outputs, plan.norm_width)
    total = zero_registers(8 * len(outputs.channels))
    for row in range(popc(mask)):
        no_unroll()
        factor = route_weight(first_expert(mask, ids, plan), ids, weights, plan.top_k)
        rows = collect_rows((buffers.y + row * (plan.hidden // 2),), (True,), outputs)
        total = add_routes(total, rows, (factor,), gains, shared_base(), plan.norm_width, plan.form.element)
        if not plan.norm_width:
            bar_sync(TOKEN_BARRIER, 32 * ONE_TOKEN_WARPS)
        # The expert's whole output is here, so every CTA has read its activations.
        for v in gl.static_range(len(activations.channels)):
            word = row * (plan.inner // 2) + (activations.channels[v] >> 1)
            store_global(buffers.h + word, (0, 0, 0, 0), activations.exists[v])
        mask &= mask - 1
    store_token(buffers.out, total, outputs, plan.form.element)


@gluon.jit
def _one_token_kernel(buffers: OneTokenBuffers, plan: OneTokenPlan) -> None:
    gl.static_assert(gl.num_warps() == ONE_TOKEN_WARPS)
    shared = reserve_shared(plan.shared_bytes)
    warp = warp_index()
    if not plan.are_routes_ready:
        grid_dependency_sync()
    ids = load_slots(buffers.routes.ids, plan.top_k, "ld.relaxed.gpu.global")
    prefetch_l2(buffers.x + 32 * (gl.program_id(0) % (plan.hidden // 64)), thread_index() == 0)
    open_ring(warp, plan)
    store_shared(shared_base() + plan.arrivals + 4 * thread_index(), (0,), thread_index() < plan.most_n_tiles)
    bar_sync(TOKEN_BARRIER, 32 * ONE_TOKEN_WARPS)
    if gl.program_id(0) < MULTIPLYING_CTAS:
        _multiply_n_tiles(ids, warp, buffers, plan)
    else:
        _finish_one_token(ids, buffers, plan)
    keep_shared(shared)


def one_token_experts(
    x: torch.Tensor, routes: Routes, weights: StreamExperts, are_routes_ready: bool = False
) -> torch.Tensor:
    plan = plan_one_token(weights, routes.ids.shape[1], are_routes_ready)
    out = torch.empty_like(x)
    mailboxes = zeroed_scratch(plan.top_k * (plan.inner + plan.hidden) // 2, x.device)
    buffers = OneTokenBuffers(
        x=x.view(torch.int32),
        routes=routes,
        gate_up=weights.gate_up,
        down=weights.down,
        gain=weights.norm.gain,
        h=mailboxes,
        y=mailboxes[plan.top_k * plan.inner // 2 :],
        out=out,
    )
    grid = (MULTIPLYING_CTAS.value + 1,)
    launch_kernel(_one_token_kernel, grid, buffers, compile_time(plan), num_warps=ONE_TOKEN_WARPS.value, maxnreg=128)
    return out
