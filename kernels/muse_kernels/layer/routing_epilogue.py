"""Top-8 routing and the experts' input norm, as the epilogue of the pooler. The router is fused into that launch.

The router's product comes first, so the experts are chosen while the pooler's weights are still streaming.
The next kernel starts only then, and so can request the experts' weights before it waits for their input.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.launch import grid_dependency_wait
from muse_kernels.hopper.mailbox import collect_words
from muse_kernels.hopper.memory import (
    load_floats,
    load_global,
    load_shared,
    prefetch_l2_bulk,
    store_global,
    store_shared,
)
from muse_kernels.hopper.numbers import pack_bf16, sum_of_squares, unpack_bf16
from muse_kernels.hopper.reductions import cta_reduce_sum, in_integer_order, redux
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    as_word,
    bar_sync,
    lane_index,
    no_unroll,
    opaque,
    shuffle,
    shuffle_xor,
    thread_index,
    warp_reduce_sum,
    zero_registers,
)
from muse_kernels.layer.routing import EXPERT_INPUT_EPSILON, ROUTER_MULTIPLIER, Routing
from muse_kernels.moe.problem import TOP_K, Routes
from muse_kernels.projections.linear import LinearWeight
from muse_kernels.projections.skinny.kernel import Epilogue

ALL_EXPERTS = gl.constexpr(256)  # eight to a lane
POOLED_WIDTH = gl.constexpr(4096)  # eight channels to a thread
SCORES_BARRIER = gl.constexpr(11)
CHOSEN = gl.constexpr(-(2**31))


class Routed(NamedTuple):
    weights: Routing
    local_start: torch.Tensor
    ids: torch.Tensor
    routes: Routes
    x: torch.Tensor


@gluon.jit
def _collect_logits(rows: gl.tensor, PARTS: gl.constexpr) -> Registers:
    """Waits for the parts of four experts' logits, and adds them up.

    Beside the stream of weights a load takes microseconds, so all the loads are made at once.
    """
    gl.static_assert(PARTS % 2 == 0, "half a warp takes every other part")
    slots = [rows + (lane_index() >> 4) * ALL_EXPERTS + 2 * i * ALL_EXPERTS for i in indices(PARTS // 2)]
    words = collect_words(slots, [True for _ in slots], [4 for _ in slots])
    logits = zero_registers(4)
    for part in gl.static_range(len(slots)):
        logits = [logits[i] + as_float(words[part][i]) for i in indices(4)]
    return [logit + shuffle_xor(logit, 16) for logit in logits]


@gluon.jit
def _route_token(token: gl.tensor, rows: gl.tensor, scratch: gl.tensor, routed: Routed, PARTS: gl.constexpr) -> None:
    warp = thread_index() >> 5 & 3
    biases = load_floats(routed.weights.bias + 8 * lane_index(), 8)
    first = 64 * warp + 4 * (lane_index() & 15)
    prefetch_l2_bulk(routed.weights.input_gain, 4 * POOLED_WIDTH, (thread_index() & 127 == 0) & (token == 0))
    grid_dependency_wait()
    first_local = load_global(routed.local_start, True, (0,))[0]
    scores = [1 / (1 + gl.exp(-ROUTER_MULTIPLIER * logit)) for logit in _collect_logits(rows + first, PARTS)]
    bar_sync(SCORES_BARRIER, 128)  # the previous token's scores have been read
    store_shared(scratch + 4 * first, [as_word(score) for score in scores], lane_index() < 16)
    bar_sync(SCORES_BARRIER, 128)
    if warp == 0:
        words = load_shared(scratch + 32 * lane_index(), 4) + load_shared(scratch + 32 * lane_index() + 16, 4)
        _store_best(token, [as_float(word) for word in words], biases, first_local, routed)


@gluon.jit
def _store_best(token: gl.tensor, scores: Registers, biases: Registers, first_local: gl.tensor, routed: Routed) -> None:
    """Chooses the token's experts and stores its routes. Lane i gets the i-th best, and ties go to the lower expert."""
    keys = [gl.maximum(in_integer_order(as_word(scores[i] + biases[i])), CHOSEN + 1) for i in indices(8)]
    expert, score = 0, 0.0
    for place in range(0, TOP_K, opaque(1)):
        no_unroll()
        lane_key = keys[0]
        lane_expert = 8 * lane_index()
        lane_score = scores[0]
        for i in gl.static_range(1, 8):
            is_better = keys[i] > lane_key
            lane_key = gl.maximum(keys[i], lane_key)
            lane_score = gl.where(is_better, scores[i], lane_score)
            lane_expert = gl.where(is_better, 8 * lane_index() + i, lane_expert)
        best = redux(gl.where(lane_key == redux(lane_key, "max"), lane_expert, ALL_EXPERTS), "min")
        best_score = as_float(shuffle(as_word(lane_score), best >> 3))
        expert = gl.where(lane_index() == place, best, expert)
        score = gl.where(lane_index() == place, best_score, score)
        keys = [gl.where(8 * lane_index() + i == best, CHOSEN, keys[i]) for i in indices(8)]
    route = token * TOP_K + lane_index()
    is_route = lane_index() < TOP_K
    store_global(routed.ids + route, (expert,), is_route)
    store_global(routed.routes.ids + route, ((expert - first_local) & ALL_EXPERTS - 1,), is_route)
    store_global(routed.routes.weights + route, (as_word(score / (warp_reduce_sum(score, 3) + 1e-15)),), is_route)


@gluon.jit
def _input_gains(guard: gl.tensor, routed: Routed, _WIDTH: gl.constexpr) -> Registers:
    gains = routed.weights.input_gain + 8 * thread_index()
    return load_global(gains, guard, (0, 0, 0, 0)) + load_global(gains + 4, guard, (0, 0, 0, 0))


@gluon.jit
def _norm_token(
    token: gl.tensor, row: gl.tensor, scratch: gl.tensor, gains: Registers, routed: Routed, WIDTH: gl.constexpr
) -> None:
    gl.static_assert(WIDTH == POOLED_WIDTH and 8 * 32 * gl.num_warps() == WIDTH)
    pooled = unpack_bf16(collect_words((row + 4 * thread_index(),), (True,), (4,))[0])
    factor = gl.rsqrt(cta_reduce_sum((sum_of_squares(pooled),), scratch)[0] * (1 / WIDTH) + EXPERT_INPUT_EPSILON)
    x = [pooled[i] * factor * as_float(gains[i]) for i in indices(8)]
    words = [pack_bf16(x[2 * i], x[2 * i + 1]) for i in indices(4)]
    store_global(routed.x + (token * WIDTH + 8 * thread_index()), words, True)


def routing_epilogue(
    tokens: int, router: LinearWeight, weights: Routing, local_start: torch.Tensor
) -> tuple[Epilogue, Routed]:
    """Returns the epilogue, and the tensors that it will fill, which are those that `route_tokens` returns."""
    ids = local_start.new_empty(tokens, TOP_K.value)
    routes = Routes(torch.empty_like(ids), torch.empty_like(ids, dtype=torch.float32))
    routed = Routed(weights, local_start, ids, routes, ids.new_empty(tokens, POOLED_WIDTH.value, dtype=torch.bfloat16))
    epilogue = Epilogue(
        begin=_route_token, load=_input_gains, finish=_norm_token, arguments=routed, router=router.blocks
    )
    return epilogue, routed
