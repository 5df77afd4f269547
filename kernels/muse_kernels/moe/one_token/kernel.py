"""The routed experts of a single token, in one launch with no queue.

A token's experts take a few microseconds each, so what counts is how soon the stream of weights starts, and how little
is left to do when it ends. Each of 128 CTAs has the same three N tiles of every expert. Its warps split K and never
wait for one another: each fetches its own units, and the last to finish an N tile adds their sums. Activations pass
between CTAs through a mailbox, and so do the experts' outputs, to one more CTA that finishes the token.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import compile_time, indices
from muse_kernels.hopper.launch import LAUNCH_OPTIONS, grid_dependency_sync, sm_count
from muse_kernels.hopper.memory import (
    collect_words,
    keep_shared,
    load_floats,
    load_global,
    load_shared,
    post_words,
    prefetch_l2,
    reserve_shared,
    shared_base,
    store_global,
    store_shared,
)
from muse_kernels.hopper.numbers import pack_bf16
from muse_kernels.hopper.reductions import reduce_scatter
from muse_kernels.hopper.scratch import zeroed_scratch
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    as_word,
    asm_volatile,
    bar_sync,
    bfind,
    lane_index,
    no_unroll,
    popc,
    shuffle,
    shuffle_xor,
    sync_warp,
    thread_index,
    warp_index,
    zero_registers,
)
from muse_kernels.moe.one_token.activations import are_activations_posted, load_activations
from muse_kernels.moe.one_token.plan import (
    MULTIPLYING_CTAS,
    ONE_TOKEN_WARPS,
    ONE_TOKEN_WIDTH,
    ROW_WORDS,
    WARP_SUMS_BYTES,
    WARP_UNITS,
    CtaNTiles,
    OneTokenBuffers,
    OneTokenPlan,
    cta_n_tiles,
    local_experts,
    plan_one_token,
)
from muse_kernels.moe.one_token.ring import now_ns, open_ring, request_first_n_tile, request_units, units_due, wait_unit
from muse_kernels.moe.problem import BANK_EXPERTS, Routes
from muse_kernels.moe.stream.epilogue import load_row_terms, scaled_rows, swiglu_word
from muse_kernels.moe.stream.kernel import StreamExperts
from muse_kernels.moe.stream.layout import TILE_N, load_bases
from muse_kernels.moe.stream.routes import load_slots, route_weight
from muse_kernels.moe.stream.single_route import ACTIVATION_RAISE, add_unit, raised
from muse_kernels.moe.stream.tokens import add_routes

TOKEN_BARRIER = gl.constexpr(8)
FIRST_UNITS = gl.constexpr(2)  # that a warp requests at once


@gluon.jit
def _is_last_to_store(row_sum: gl.tensor, n_tile: gl.tensor, warp: gl.tensor, plan: OneTokenPlan) -> gl.tensor:
    """Shared memory serves each warp's accesses in order. A fence would also wait for its loads of activations."""
    own = shared_base() + plan.sums + (n_tile * ONE_TOKEN_WARPS + warp) * WARP_SUMS_BYTES + 4 * lane_index()
    store_shared(own, (as_word(row_sum),), True)
    sync_warp()
    arrivals = shared_base() + plan.arrivals + 4 * n_tile
    before = asm_volatile("@$2 atom.relaxed.cta.shared.inc.u32 $0, [$1], -1;", ",r,b", (arrivals, lane_index() == 0))
    return shuffle(before, 0) == ONE_TOKEN_WARPS - 1


@gluon.jit
def _post_n_tile(
    n_tile: gl.tensor, factors: gl.tensor, n_tiles: CtaNTiles, buffers: OneTokenBuffers, plan: OneTokenPlan
) -> None:
    """Adds the warps' sums in a fixed order, and posts the N tile's activations or outputs."""
    is_down, expert = n_tile >= 2 * n_tiles.experts, shuffle(n_tiles.expert, n_tile)
    quad = shuffle(n_tiles.in_matrix, n_tile) * (TILE_N // 4) + (lane_index() >> 2)
    terms = load_row_terms(expert, is_down, quad, buffers.gate_up, buffers.down, ONE_TOKEN_WIDTH, ONE_TOKEN_WIDTH)
    first = shared_base() + plan.sums + n_tile * ONE_TOKEN_WARPS * WARP_SUMS_BYTES
    own = first + (lane_index() & 3) * WARP_SUMS_BYTES + (lane_index() >> 2) * 16
    parts = [load_shared(own + 4 * i * WARP_SUMS_BYTES, 4) for i in indices(ONE_TOKEN_WARPS // 4)]
    sums = zero_registers(4)
    for i in gl.static_range(len(parts)):
        sums = [sums[row] + as_float(parts[i][row]) for row in indices(4)]
    for bit in gl.static_range(2):
        sums = [value + shuffle_xor(value, 1 << bit) for value in sums]
    rows = scaled_rows(sums, as_float(shuffle(factors, n_tile)) * (1 / ACTIVATION_RAISE), terms)
    if is_down:
        words = [pack_bf16(rows[2 * strip], rows[2 * strip + 1]) for strip in indices(2)]
        post_words(buffers.y + ((n_tile - 2 * n_tiles.experts) * ROW_WORDS + 2 * quad), words, lane_index() & 3 == 0)
    else:
        activations = raised((swiglu_word(rows, plan.swiglu),))
        post_words(buffers.h + ((n_tile >> 1) * ROW_WORDS + quad), activations, lane_index() & 3 == 0)


@gluon.jit
def _load_x(warp: gl.tensor, buffers: OneTokenBuffers) -> Registers:
    zeros = [gl.to_tensor(0) for _ in indices(8)]
    return [load_activations(buffers.x, own * ONE_TOKEN_WARPS + warp, True, zeros) for own in indices(WARP_UNITS)]


@gluon.jit
def _multiply_n_tiles(ids: gl.tensor, warp: gl.tensor, buffers: OneTokenBuffers, plan: OneTokenPlan) -> None:
    mask, started = local_experts(ids, plan), now_ns()
    requested = request_first_n_tile(mask, warp, buffers, plan)
    n_tiles = cta_n_tiles(shuffle(mask, 0), plan)
    if not plan.are_routes_ready:
        x = _load_x(warp, buffers)
    factors = gl.where(lane_index() >= 2 * n_tiles.experts, buffers.down.factors, buffers.gate_up.factors)
    factors = load_global(factors + n_tiles.expert, n_tiles.expert >= 0, (0,))[0]
    if plan.are_routes_ready:
        grid_dependency_sync()
        x = _load_x(warp, buffers)
        started = now_ns() - FIRST_UNITS * plan.unit_ns  # those have arrived by now
        requested = request_units(requested, FIRST_UNITS + 1, warp, n_tiles, buffers, plan)
    operands = [raised(words) for words in x]
    for n_tile in range(3 * n_tiles.experts):
        no_unroll()
        down_n_tile, sums = n_tile - 2 * n_tiles.experts, zero_registers(4)
        next_operands: Registers = ()
        for own in gl.static_range(WARP_UNITS):
            b, unit_index, count = operands[own], own * ONE_TOKEN_WARPS + warp, n_tile * WARP_UNITS + own
            if down_n_tile >= 0:
                while not are_activations_posted(b):
                    b = load_activations(buffers.h + down_n_tile * ROW_WORDS, unit_index, True, b)
            unit = wait_unit(count, warp, plan)
            sums = add_unit(sums, unit, b, load_bases(unit + plan.unit_bytes), plan.scale_bytes)
            requested = request_units(requested, units_due(count + 1, started, plan), warp, n_tiles, buffers, plan)
            # The next N tile's activations have most likely been posted by now.
            has_next = (down_n_tile >= -1) & (down_n_tile + 1 < n_tiles.experts)
            next_operands += (load_activations(buffers.h + (down_n_tile + 1) * ROW_WORDS, unit_index, has_next, b),)
        operands = next_operands
        if _is_last_to_store(reduce_scatter(sums), n_tile, warp, plan):
            _post_n_tile(n_tile, factors, n_tiles, buffers, plan)


@gluon.jit
def _finish_one_token(ids: gl.tensor, buffers: OneTokenBuffers, plan: OneTokenPlan) -> None:
    """The post-norm and the weighted sum, expert by expert as they come. A thread has eight channels."""
    grid_dependency_sync()
    weights = load_slots(buffers.routes.weights, plan.top_k)
    mask, word = local_experts(ids, plan), 4 * thread_index()
    gains, total = load_floats(buffers.gain + 2 * word, 8), zero_registers(8)
    for row in range(popc(mask)):
        no_unroll()
        factor = route_weight(bfind(mask & -mask), ids, weights, plan.top_k)
        rows = collect_words((buffers.y + (row * ROW_WORDS + word),), (True,), (4,))
        total = add_routes(total, rows, (factor,), gains, shared_base(), plan.norm_width)
        if not plan.norm_width:
            bar_sync(TOKEN_BARRIER, 32 * ONE_TOKEN_WARPS)
        # The expert's whole output is here, so every CTA has read its activations.
        store_global(buffers.h + (row * ROW_WORDS + word), (0, 0, 0, 0), True)
        mask &= mask - 1
    store_global(buffers.out + 2 * word, [pack_bf16(total[2 * i], total[2 * i + 1]) for i in indices(4)], True)


@gluon.jit
def _one_token_kernel(buffers: OneTokenBuffers, plan: OneTokenPlan) -> None:
    gl.static_assert(gl.num_warps() == ONE_TOKEN_WARPS and 3 * plan.top_k <= 32, "a lane has an N tile")
    shared, warp = reserve_shared(plan.shared_bytes), warp_index()
    if not plan.are_routes_ready:
        grid_dependency_sync()
    ids = load_slots(buffers.routes.ids, plan.top_k, "ld.relaxed.gpu.global")
    prefetch_l2(buffers.x + 32 * (gl.program_id(0) % (ROW_WORDS // 32)), thread_index() == 0)
    open_ring(warp, plan)
    store_shared(shared_base() + plan.arrivals + 4 * thread_index(), (0,), thread_index() < 3 * plan.top_k)
    bar_sync(TOKEN_BARRIER, 32 * ONE_TOKEN_WARPS)
    if gl.program_id(0) < MULTIPLYING_CTAS:
        _multiply_n_tiles(ids, warp, buffers, plan)
    else:
        _finish_one_token(ids, buffers, plan)
    keep_shared(shared)


def serves_one_token(x: torch.Tensor, weights: StreamExperts) -> bool:
    is_tuned = x.shape == (1, ONE_TOKEN_WIDTH.value) and weights.inner == ONE_TOKEN_WIDTH.value
    return is_tuned and len(weights.down.packed) <= BANK_EXPERTS.value and sm_count(x.device) > MULTIPLYING_CTAS.value


def one_token_experts(
    x: torch.Tensor, routes: Routes, weights: StreamExperts, are_routes_ready: bool = False
) -> torch.Tensor:
    top_k = routes.ids.shape[1]
    words, out = top_k * ROW_WORDS.value, torch.empty_like(x)
    mailboxes = zeroed_scratch(2 * words, x.device)
    buffers = OneTokenBuffers(
        x=x.view(torch.int32),
        routes=routes,
        gate_up=weights.gate_up,
        down=weights.down,
        gain=weights.norm.gain,
        h=mailboxes,
        y=mailboxes[words:],
        out=out,
    )
    plan = plan_one_token(
        len(weights.down.packed), top_k, weights.norm.width, weights.scale_bytes, weights.swiglu, are_routes_ready
    )
    grid = (MULTIPLYING_CTAS.value + 1,)
    _one_token_kernel[grid](buffers, compile_time(plan), num_warps=ONE_TOKEN_WARPS.value, **LAUNCH_OPTIONS)
    return out
