"""A decoder layer between its collectives, which sum `o` and the experts over the ranks.

Each half is one launch where the GPU has room for an epilogue, and otherwise takes its steps one by one. It also does
so where the ranks share the pooler's and the unpooler's products out, since a collective then follows each product.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from muse_kernels.layer.boundary import Boundary, residual_norm
from muse_kernels.layer.boundary_epilogue import boundary_epilogue, suits_epilogue
from muse_kernels.layer.decoder import FUSED_SHAPES
from muse_kernels.layer.heuristics import MOST_DECODE_TOKENS
from muse_kernels.layer.prefill import prefill_logits, prefill_residual_norm, route_then_pool
from muse_kernels.layer.routing import Routing, route_tokens
from muse_kernels.layer.routing_epilogue import routing_epilogue
from muse_kernels.moe.experts import PreparedExperts, routed_experts
from muse_kernels.moe.problem import TOP_K
from muse_kernels.projections.linear import LinearWeight, linear_into, takes_epilogue
from muse_kernels.projections.packed import packed_linear

_, ROUTER_SHAPE, POOLER_SHAPE, UNPOOLER_SHAPE = FUSED_SHAPES

# It gives the pooler's whole product, of which this rank makes a part.
SharedPooler = Callable[[torch.Tensor], torch.Tensor]


class SplitWeights(NamedTuple):
    """The experts are this rank's. Every rank has all the rest."""

    after_attention: Boundary
    router: LinearWeight
    pooler: LinearWeight
    routing: Routing
    top_k: int
    first_expert: torch.Tensor  # int32 [1]
    local_experts: int
    experts: PreparedExperts
    unpooler: LinearWeight
    after_experts: Boundary


def serves(tokens: int, weights: SplitWeights) -> bool:
    """Prefill is served only in Muse Spark's shapes."""
    matrices = weights.router, weights.pooler, weights.unpooler
    is_tuned = all(
        matrix.blocks and matrix.rows.shape == shape for matrix, shape in zip(matrices, FUSED_SHAPES[1:], strict=True)
    )
    return tokens > 0 and (tokens <= MOST_DECODE_TOKENS or is_tuned)


def _boundary_finish(
    stream: torch.Tensor, branch: torch.Tensor, weights: Boundary
) -> tuple[torch.Tensor, torch.Tensor]:
    return (residual_norm if len(stream) <= MOST_DECODE_TOKENS else prefill_residual_norm)(stream, branch, weights)


def _fuses(tokens: int, weight: LinearWeight, shape: tuple[int, int, int]) -> bool:
    return weight.rows.shape == shape and takes_epilogue(tokens, weight)


def _route_pooled(h: torch.Tensor, pooled: torch.Tensor, weights: SplitWeights) -> torch.Tensor:
    logits = (packed_linear if len(h) <= MOST_DECODE_TOKENS else prefill_logits)(h, weights.router)
    _, routes, x = route_tokens(logits, pooled, weights.routing, weights.first_expert, weights.top_k)
    return routed_experts(x, routes, weights.experts)


def _route_to_experts(h: torch.Tensor, weights: SplitWeights) -> torch.Tensor:
    router, pooler = weights.router, weights.pooler
    if len(h) > MOST_DECODE_TOKENS:
        x, routes = route_then_pool(
            h, router, pooler, weights.routing, weights.first_expert, weights.local_experts, weights.top_k
        )
        return routed_experts(x, routes, weights.experts)
    if weights.top_k == TOP_K.value and _fuses(len(h), router, ROUTER_SHAPE) and _fuses(len(h), pooler, POOLER_SHAPE):
        epilogue, routed = routing_epilogue(len(h), router, weights.routing, weights.first_expert)
        linear_into(epilogue, h, pooler)
        return routed_experts(routed.x, routed.routes, weights.experts, are_routes_ready=True)
    return _route_pooled(h, packed_linear(h, pooler), weights)


def up_to_experts_sum(
    stream: torch.Tensor, attended: torch.Tensor, weights: SplitWeights, shared_pooler: SharedPooler | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes `o`'s output, summed over the ranks. Returns this rank's share of the experts' output, and the stream."""
    h, stream = _boundary_finish(stream, attended, weights.after_attention)
    if shared_pooler:
        return _route_pooled(h, shared_pooler(h), weights), stream
    return _route_to_experts(h, weights), stream


def after_unpooler(
    stream: torch.Tensor, unpooled: torch.Tensor, weights: SplitWeights
) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes the unpooler's whole product. Returns the next attention's input, and the new stream."""
    return _boundary_finish(stream, unpooled, weights.after_experts)


def after_experts_sum(
    stream: torch.Tensor, mixed: torch.Tensor, weights: SplitWeights
) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes the experts' output, summed over the ranks. Returns the next attention's input, and the new stream."""
    if _fuses(len(mixed), weights.unpooler, UNPOOLER_SHAPE) and suits_epilogue(weights.after_experts):
        epilogue, next_input, stream = boundary_epilogue(stream, weights.after_experts)
        linear_into(epilogue, mixed, weights.unpooler)
        return next_input, stream
    return after_unpooler(stream, packed_linear(mixed, weights.unpooler), weights)
