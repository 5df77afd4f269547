"""One GPU's share of a decoder layer. Each launch starts while the one before it is still running."""

import functools
from typing import NamedTuple

import torch

from muse_kernels.attention.attention import gated_attention
from muse_kernels.attention.problem import AttentionRule, PagedCache
from muse_kernels.layer.boundary import Boundary, cross_boundary, prepare_boundary
from muse_kernels.layer.routing import Routing, route_tokens
from muse_kernels.moe.experts import PreparedExperts, prepare_experts, routed_experts
from muse_kernels.moe.problem import expert_matrices
from muse_kernels.projections.linear import LinearWeight, linear, prepare_linear

EXPERTS_PER_TOKEN = 8
GPUS = 8
PREFETCH_BYTES = 16 << 20  # of a projection's weights, asked for while the kernel before it runs
SLICED_UNPOOLER_TOKENS = 8  # up to here each GPU computes only its own slice of the unpooler's columns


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


def prepare_layer(weights: dict[str, torch.Tensor]) -> LayerWeights:
    gate_up, down = (expert_matrices(weights, name, len(weights[name])) for name in ("w13", "w2"))
    return LayerWeights(
        **{name: prepare_linear(weights[name]) for name in ("qkv_gate", "o", "router", "pooler", "unpooler")},
        after_attention=prepare_boundary(None, weights["attn_residual_gate"], weights["pre_ffn_norm"]),
        routing=Routing(weights["router_bias"], 1 + weights["pre_expert_norm"].float()),
        experts=prepare_experts(gate_up, down, weights["post_expert_norm"]),
        after_experts=prepare_boundary(
            weights["post_ffn_norm"], weights["ffn_residual_gate"], weights["next_pre_attn_norm"]
        ),
    )


def decoder_layer(
    attention_input: torch.Tensor,
    stream: torch.Tensor,
    cache: PagedCache,
    rule: AttentionRule,
    local_start: torch.Tensor,
    weights: LayerWeights,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The next layer's attention input, the residual stream and the chosen experts."""
    tokens, hidden = stream.shape
    qkv = linear(attention_input, weights.qkv_gate).unflatten(0, (len(cache.lengths), -1))
    attended = gated_attention(qkv, cache, rule).flatten(0, 1)
    project = functools.partial(linear, prefetch=PREFETCH_BYTES)
    h, stream = cross_boundary(stream, project(attended, weights.o), weights.after_attention)

    logits, pooled = project(h, weights.router), project(h, weights.pooler)
    ids, routes, x = route_tokens(logits, pooled, weights.routing, local_start, EXPERTS_PER_TOKEN)
    mixed = routed_experts(x, routes, weights.experts)
    branch = project(mixed, weights.unpooler, hidden // GPUS if tokens <= SLICED_UNPOOLER_TOKENS else hidden)
    return *cross_boundary(stream, branch, weights.after_experts), ids
