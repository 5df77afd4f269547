"""Top-k routing and the experts' input norm, which share a launch because neither needs the other."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from muse_kernels.hopper.compile_time import padded
from muse_kernels.hopper.launch import grid_dependency_sync, launch_kernel
from muse_kernels.moe.problem import Routes

ROUTER_MULTIPLIER = tl.constexpr(0.1767766952966369)
EXPERT_INPUT_EPSILON = tl.constexpr(1e-5)
NORM_PIECE = tl.constexpr(1024)  # channels; a program is a single warp, so that it needs no barrier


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
    top_k: tl.tensor,
) -> None:
    expert = tl.arange(0, padded(EXPERTS))
    token = tl.program_id(0)
    biases = tl.load(bias + expert, expert < EXPERTS, -float("inf"))
    grid_dependency_sync()
    first_local = tl.load(local_start)
    scores = tl.sigmoid(tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, 0.0) * ROUTER_MULTIPLIER)
    # As integers in the same order, a warp finds the largest in one instruction. Ties go to the lower expert.
    bits = (scores + biases).to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    rank = tl.zeros_like(expert) + top_k
    for place in range(top_k):  # not a constant, or the loop would be unrolled into cold code
        is_best = expert == tl.min(tl.where((keys == tl.max(keys)) & (rank == top_k), expert, EXPERTS))
        keys = tl.where(is_best, -(2**31), keys)
        rank = tl.where(is_best, place, rank)
    is_chosen = rank < top_k
    route = token * top_k + rank
    tl.store(ids + route, expert, is_chosen)
    tl.store(routes.ids + route, (expert - first_local + EXPERTS) % EXPERTS, is_chosen)
    tl.store(routes.weights + route, scores / (tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-15), is_chosen)


@triton.jit
def _normalise_input(pooled: tl.tensor, gain: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Normalises one piece of a token's row. Each piece works out the whole row's norm."""
    everywhere = tl.arange(0, padded(WIDTH))
    channel = (tl.program_id(1) - 1) * NORM_PIECE + tl.arange(0, NORM_PIECE)
    gains = tl.load(gain + channel, channel < WIDTH, 0.0)
    grid_dependency_sync()
    start = tl.program_id(0).to(tl.int64) * WIDTH
    piece = tl.load(pooled + start + channel, channel < WIDTH, 0.0).to(tl.float32)
    row = tl.load(pooled + start + everywhere, everywhere < WIDTH, 0.0).to(tl.float32)
    factor = tl.rsqrt(tl.sum(row * row) / WIDTH + EXPERT_INPUT_EPSILON)
    tl.store(x + start + channel, piece * factor * gains, channel < WIDTH)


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
    top_k: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    if tl.program_id(1) == 0:
        _choose_experts(logits, weights.bias, local_start, ids, routes, EXPERTS, top_k)
    else:
        _normalise_input(pooled, weights.input_gain, x, WIDTH)


def route_tokens(
    logits: torch.Tensor, pooled: torch.Tensor, weights: Routing, local_start: torch.Tensor, top_k: int
) -> tuple[torch.Tensor, Routes, torch.Tensor]:
    """Returns the chosen experts' global ids, the routes with ids counted from `local_start`, and the experts' x."""
    tokens, experts = logits.shape
    ids = local_start.new_empty(tokens, top_k)
    x = torch.empty_like(pooled)
    routes = Routes(torch.empty_like(ids), logits.new_empty(tokens, top_k))
    launch_kernel(
        _routing_kernel,
        (tokens, 1 + triton.cdiv(x.shape[1], NORM_PIECE.value)),
        logits,
        pooled,
        weights,
        local_start,
        ids,
        routes,
        x,
        experts,
        top_k,
        x.shape[1],
        num_warps=1,
    )
    return ids, routes, x
