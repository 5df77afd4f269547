"""One GPU's share of a decoder layer. Each launch starts while the one before it is still running."""

from typing import NamedTuple

import torch

from muse_kernels.attention.attention import gated_attention
from muse_kernels.attention.problem import AttentionRule, PagedCache
from muse_kernels.layer.boundary import Boundary, prepare_boundary, residual_norm
from muse_kernels.layer.boundary_epilogue import boundary_epilogue, suits_epilogue
from muse_kernels.layer.routing import Routing, route_tokens
from muse_kernels.layer.routing_epilogue import routing_epilogue
from muse_kernels.moe.experts import PreparedExperts, routed_experts
from muse_kernels.moe.problem import TOP_K
from muse_kernels.projections.linear import LinearWeight, linear, linear_into, prepare_linear, takes_epilogue

GPUS = 8
SLICED_UNPOOLER_TOKENS = 8  # up to here each GPU computes only its own slice of the unpooler's columns
FUSED_SHAPES = (8192, 1, 1024), (256, 2, 8192), (4096, 1, 8192), (8192, 1, 4096)  # o, router, pooler, unpooler

LayerOutputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # the next attention input, the stream, the experts


class LayerWeights(NamedTuple):
    qkv_gate: LinearWeight
    o: LinearWeight
    router: LinearWeight
    pooler: LinearWeight
    unpooler: LinearWeight
    after_attention: Boundary
    routing: Routing
    experts: PreparedExperts
    after_experts: Boundary
    top_k: int = TOP_K.value
    unpooler_slices: int = GPUS


def prepare_layer(weights: dict[str, torch.Tensor], experts: PreparedExperts) -> LayerWeights:
    return LayerWeights(
        qkv_gate=prepare_linear(weights["qkv_gate"]),
        o=prepare_linear(weights["o"]),
        router=prepare_linear(weights["router"]),
        pooler=prepare_linear(weights["pooler"]),
        unpooler=prepare_linear(weights["unpooler"]),
        after_attention=prepare_boundary(None, weights["attn_residual_gate"], weights["pre_ffn_norm"]),
        routing=Routing(weights["router_bias"], 1 + weights["pre_expert_norm"].float()),
        experts=experts,
        after_experts=prepare_boundary(
            weights["post_ffn_norm"], weights["ffn_residual_gate"], weights["next_pre_attn_norm"]
        ),
    )


def _branch_width(stream: torch.Tensor, weights: LayerWeights) -> int:
    return stream.shape[1] // (weights.unpooler_slices if len(stream) <= SLICED_UNPOOLER_TOKENS else 1)


def _can_fuse(tokens: int, weights: LayerWeights) -> bool:
    later = weights.o, weights.router, weights.pooler, weights.unpooler
    return (
        tuple(weight.rows.shape for weight in later) == FUSED_SHAPES
        and weights.top_k == TOP_K.value
        and all(takes_epilogue(tokens, weight) for weight in later)
        and all(map(suits_epilogue, (weights.after_attention, weights.after_experts)))
    )


def _after_attention_in_steps(
    attended: torch.Tensor, stream: torch.Tensor, local_start: torch.Tensor, weights: LayerWeights
) -> LayerOutputs:
    h, stream = residual_norm(stream, linear(attended, weights.o), weights.after_attention)
    logits, pooled = linear(h, weights.router), linear(h, weights.pooler)
    ids, routes, x = route_tokens(logits, pooled, weights.routing, local_start, weights.top_k)
    branch = linear(routed_experts(x, routes, weights.experts), weights.unpooler, _branch_width(stream, weights))
    return *residual_norm(stream, branch, weights.after_experts), ids


def _after_attention_fused(
    attended: torch.Tensor, stream: torch.Tensor, local_start: torch.Tensor, weights: LayerWeights
) -> LayerOutputs:
    """Takes four launches, because every step between two products is the epilogue of the first."""
    epilogue, h, stream = boundary_epilogue(stream, weights.after_attention)
    linear_into(epilogue, attended, weights.o)
    epilogue, routed = routing_epilogue(len(h), weights.router, weights.routing, local_start)
    linear_into(epilogue, h, weights.pooler)
    mixed = routed_experts(routed.x, routed.routes, weights.experts, are_routes_ready=True)
    epilogue, next_input, stream = boundary_epilogue(stream, weights.after_experts)
    linear_into(epilogue, mixed, weights.unpooler, _branch_width(stream, weights))
    return next_input, stream, routed.ids


def decoder_layer(
    attention_input: torch.Tensor,
    stream: torch.Tensor,
    cache: PagedCache,
    rule: AttentionRule,
    local_start: torch.Tensor,
    weights: LayerWeights,
) -> LayerOutputs:
    qkv = linear(attention_input, weights.qkv_gate).unflatten(0, (len(cache.lengths), -1))
    attended = gated_attention(qkv, cache, rule, is_cache_ready=True).flatten(0, 1)
    rest = _after_attention_fused if _can_fuse(len(stream), weights) else _after_attention_in_steps
    return rest(attended, stream, local_start, weights)
