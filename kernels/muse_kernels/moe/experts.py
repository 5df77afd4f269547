"""One GPU's routed experts, with their post-norm and weighted sum."""

import torch
import torch.nn.functional as F

from muse_kernels.hopper.launch import INTERPRETED, sm_count
from muse_kernels.moe.general import PlanarExperts, general_experts, prepare_planar_experts
from muse_kernels.moe.grouped.experts import grouped_experts
from muse_kernels.moe.heuristics import expert_tiling, joined_plan, stream_tiling, suits_one_token
from muse_kernels.moe.one_token.joined import joined_experts
from muse_kernels.moe.one_token.kernel import one_token_experts
from muse_kernels.moe.problem import PLAIN_ACTIVATION, TOP_K, Activation, Matrices, PostNorm, Routes
from muse_kernels.moe.stream.kernel import stream_experts
from muse_kernels.moe.stream.weights import StreamExperts, is_stream_shape, prepare_stream_experts

PreparedExperts = StreamExperts | PlanarExperts


def prepare_experts(
    gate_up: Matrices,
    down: Matrices,
    post_norm: torch.Tensor | None,
    top_k: int = TOP_K.value,
    activation: Activation = PLAIN_ACTIVATION,
) -> PreparedExperts:
    """Repacks the weights losslessly. `gate_up` has the gate's rows, if there is one, then the up projection's."""
    assert (gate_up.row_terms is None) == (down.row_terms is None)
    experts, hidden, half_inner = down.codes.shape
    norm = PostNorm(down.global_scales.new_ones(hidden), 0)
    if post_norm is not None:
        norm = PostNorm(1 + post_norm.float(), hidden)
    is_tuned = not INTERPRETED and is_stream_shape(experts, hidden, 2 * half_inner, top_k)
    streamed = prepare_stream_experts(gate_up, down, norm, activation) if is_tuned else None
    return streamed or prepare_planar_experts(gate_up, down, norm, activation)


def routed_experts(
    x: torch.Tensor, routes: Routes, weights: PreparedExperts, are_routes_ready: bool = False
) -> torch.Tensor:
    """Returns the weighted sum over each token's local routes, for `x [tokens, hidden]` of the weights' `dtype`.

    `are_routes_ready` promises that the ids are in memory before the previous kernel lets this one start.
    """
    if padding := len(weights.norm.gain) - x.shape[1]:
        return routed_experts(F.pad(x, (0, padding)), routes, weights)[:, :-padding].contiguous()
    if not isinstance(weights, StreamExperts):
        return general_experts(x, routes, weights, expert_tiling(len(x)))
    tokens, top_k = routes.ids.shape
    if suits_one_token(tokens, top_k, weights, sm_count(x.device)):
        return one_token_experts(x, routes, weights, are_routes_ready=are_routes_ready)
    if plan := joined_plan(tokens, top_k, weights, sm_count(x.device)):
        return joined_experts(x, routes, weights, plan)
    if tiling := stream_tiling(tokens, top_k, weights):
        return stream_experts(x, routes, weights, tiling, are_routes_ready=are_routes_ready)
    return grouped_experts(x, routes, weights)
