"""Top-k routing and the experts' input norm, which share a launch because neither needs the other."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from muse_kernels.hopper.compile_time import padded
from muse_kernels.hopper.launch import wait_for_inputs
from muse_kernels.moe.problem import Routes

ROUTER_MULTIPLIER = tl.constexpr(0.1767766952966369)
EXPERT_INPUT_EPSILON = tl.constexpr(1e-5)


class Routing(NamedTuple):
    bias: torch.Tensor  # FP32 [all experts]; it chooses the experts but does not weigh them
    input_gain: torch.Tensor  # FP32 [the experts' width]


@triton.jit
def _choose_experts(
    logits: tl.tensor,
    bias: tl.tensor,
    local_start: tl.tensor,
    ids: tl.tensor,
    routes: Routes,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    expert, token = tl.arange(0, EXPERTS), tl.program_id(0)
    biases = tl.load(bias + expert)
    wait_for_inputs()
    first_local = tl.load(local_start)
    scores = tl.sigmoid(ROUTER_MULTIPLIER * tl.load(logits + token * EXPERTS + expert))
    # Ranking every expert against every other is one parallel step, where k maxima would be k in a row.
    biased = scores + biases
    ahead = tl.where(expert[:, None] < expert, biased[:, None] >= biased, biased[:, None] > biased)
    rank = tl.sum(ahead.to(tl.int32), 0)
    is_chosen, route = rank < TOP_K, token * TOP_K + rank
    tl.store(ids + route, expert, is_chosen)
    tl.store(routes.ids + route, (expert - first_local + EXPERTS) % EXPERTS, is_chosen)
    tl.store(routes.weights + route, scores / (tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-15), is_chosen)


@triton.jit
def _normalise_input(pooled: tl.tensor, gain: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr) -> None:
    channel = tl.arange(0, padded(WIDTH))
    gains = tl.load(gain + channel, channel < WIDTH, 0.0)
    wait_for_inputs()
    at = tl.program_id(0).to(tl.int64) * WIDTH + channel
    row = tl.load(pooled + at, channel < WIDTH, 0.0).to(tl.float32)
    tl.store(x + at, row * tl.rsqrt(tl.sum(row * row) / WIDTH + EXPERT_INPUT_EPSILON) * gains, channel < WIDTH)


@triton.jit
def _routing_kernel(
    logits: tl.tensor,
    pooled: tl.tensor,
    weights: Routing,
    local_start: tl.tensor,
    ids: tl.tensor,
    routes: Routes,
    x: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    if tl.program_id(1) == 0:
        _choose_experts(logits, weights.bias, local_start, ids, routes, EXPERTS, TOP_K)
    else:
        _normalise_input(pooled, weights.input_gain, x, WIDTH)


def route_tokens(
    logits: torch.Tensor, pooled: torch.Tensor, weights: Routing, local_start: torch.Tensor, top_k: int
) -> tuple[torch.Tensor, Routes, torch.Tensor]:
    """The chosen experts' global ids, the routes with ids counted from `local_start`, and the experts' input."""
    tokens, experts = logits.shape
    ids, x = local_start.new_empty(tokens, top_k), torch.empty_like(pooled)
    routes = Routes(torch.empty_like(ids), logits.new_empty(tokens, top_k))
    _routing_kernel[tokens, 2](
        logits, pooled, weights, local_start, ids, routes, x, experts, top_k, x.shape[1], num_warps=16, launch_pdl=True
    )
    return ids, routes, x
