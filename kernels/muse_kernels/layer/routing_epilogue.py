"""Top-8 routing and the experts' input norm, as the epilogue of the pooler. The router is fused into that launch.

The router's product comes first, so the experts are chosen while the pooler's weights are still streaming.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.launch import grid_dependency_sync
from muse_kernels.hopper.memory import collect_words, load_floats, load_global, prefetch_l2_bulk, store_global
from muse_kernels.hopper.numbers import pack_bf16, sum_of_squares, unpack_bf16
from muse_kernels.hopper.reductions import cta_reduce_sum, in_integer_order, redux
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    as_word,
    lane_index,
    no_unroll,
    opaque,
    shuffle,
    thread_index,
    warp_reduce_sum,
    zero_registers,
)
from muse_kernels.layer.routing import EXPERT_INPUT_EPSILON, ROUTER_MULTIPLIER, Routing
from muse_kernels.moe.problem import Routes
from muse_kernels.moe.stream.plan import TOP_K
from muse_kernels.projections.linear import LinearWeight
from muse_kernels.projections.skinny.kernel import Epilogue

ALL_EXPERTS = gl.constexpr(256)  # eight to a lane
POOLED_WIDTH = gl.constexpr(4096)  # eight channels to a thread
PARTS_AT_ONCE = gl.constexpr(8)
CHOSEN = gl.constexpr(-(2**31))


class Routed(NamedTuple):
    weights: Routing
    local_start: torch.Tensor
    ids: torch.Tensor
    routes: Routes
    x: torch.Tensor


@gluon.jit
def _collect_logits(rows: gl.tensor, PARTS: gl.constexpr) -> Registers:
    gl.static_assert(PARTS % PARTS_AT_ONCE == 0, "a part that nobody posts would be awaited for ever")
    logits = zero_registers(8)
    for first in range(0, PARTS, opaque(PARTS_AT_ONCE)):
        no_unroll()
        slots = [
            rows + ((first + i // 2) * ALL_EXPERTS + 8 * lane_index() + i % 2 * 4) for i in indices(2 * PARTS_AT_ONCE)
        ]
        words = collect_words(slots, [True for _ in slots], [4 for _ in slots])
        for part in gl.static_range(PARTS_AT_ONCE):
            logits = [logits[i] + as_float(words[2 * part + i // 4][i % 4]) for i in indices(8)]
    return logits


@gluon.jit
def _route_token(token: gl.tensor, rows: gl.tensor, routed: Routed, PARTS: gl.constexpr) -> None:
    """Lane i ends up with the i-th best expert. Ties go to the lower one."""
    biases = load_floats(routed.weights.bias + 8 * lane_index(), 8)
    prefetch_l2_bulk(routed.weights.input_gain, 4 * POOLED_WIDTH, (lane_index() == 0) & (token == 0))
    grid_dependency_sync()
    first_local = load_global(routed.local_start, True, (0,))[0]
    scores = [1 / (1 + gl.exp(-ROUTER_MULTIPLIER * logit)) for logit in _collect_logits(rows, PARTS)]
    keys = [gl.maximum(in_integer_order(as_word(scores[i] + biases[i])), CHOSEN + 1) for i in indices(8)]
    expert, score = 0, 0.0
    for place in range(0, TOP_K, opaque(1)):
        no_unroll()
        own_key, own_expert, own_score = keys[0], 8 * lane_index(), scores[0]
        for i in gl.static_range(1, 8):
            is_better = keys[i] > own_key
            own_key, own_score = gl.maximum(keys[i], own_key), gl.where(is_better, scores[i], own_score)
            own_expert = gl.where(is_better, 8 * lane_index() + i, own_expert)
        best = redux(gl.where(own_key == redux(own_key, "max"), own_expert, ALL_EXPERTS), "min")
        best_score = as_float(shuffle(as_word(own_score), best >> 3))
        expert, score = (
            gl.where(lane_index() == place, best, expert),
            gl.where(lane_index() == place, best_score, score),
        )
        keys = [gl.where(8 * lane_index() + i == best, CHOSEN, keys[i]) for i in indices(8)]
    route, is_route = token * TOP_K + lane_index(), lane_index() < TOP_K
    store_global(routed.ids + route, (expert,), is_route)
    store_global(routed.routes.ids + route, ((expert - first_local) & ALL_EXPERTS - 1,), is_route)
    store_global(routed.routes.weights + route, (as_word(score / (warp_reduce_sum(score, 3) + 1e-15)),), is_route)


@gluon.jit
def _norm_token(token: gl.tensor, row: gl.tensor, scratch: gl.tensor, routed: Routed, WIDTH: gl.constexpr) -> None:
    gl.static_assert(WIDTH == POOLED_WIDTH and 8 * 32 * gl.num_warps() == WIDTH)
    gains = load_floats(routed.weights.input_gain + 8 * thread_index(), 8)
    pooled = unpack_bf16(collect_words((row + 4 * thread_index(),), (True,), (4,))[0])
    factor = gl.rsqrt(cta_reduce_sum((sum_of_squares(pooled),), scratch)[0] * (1 / WIDTH) + EXPERT_INPUT_EPSILON)
    x = [pooled[i] * factor * gains[i] for i in indices(8)]
    words = [pack_bf16(x[2 * i], x[2 * i + 1]) for i in indices(4)]
    store_global(routed.x + (token * WIDTH + 8 * thread_index()), words, True)


def routing_epilogue(
    tokens: int, router: LinearWeight, weights: Routing, local_start: torch.Tensor
) -> tuple[Epilogue, Routed]:
    """And the tensors that it will fill, as `route_tokens` gives them."""
    ids = local_start.new_empty(tokens, TOP_K.value)
    routes = Routes(torch.empty_like(ids), torch.empty_like(ids, dtype=torch.float32))
    routed = Routed(weights, local_start, ids, routes, ids.new_empty(tokens, POOLED_WIDTH.value, dtype=torch.bfloat16))
    return Epilogue(begin=_route_token, finish=_norm_token, arguments=routed, router=router.blocks), routed
