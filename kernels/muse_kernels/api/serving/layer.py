"""All of a Muse Spark layer that follows its attention, fused between a server's collectives."""

import math
from typing import NamedTuple

import torch

from muse_kernels.api.serving.experts import ServedExperts
from muse_kernels.api.serving.linear import ServedMatrix
from muse_kernels.api.streams import launching_on
from muse_kernels.layer.boundary import BRANCH_EPSILON, STREAM_EPSILON, Boundary
from muse_kernels.layer.routing import EXPERT_INPUT_EPSILON, ROUTER_MULTIPLIER, Routing
from muse_kernels.layer.split import (
    SharedPooler,
    SplitWeights,
    after_experts_sum,
    after_unpooler,
    serves,
    up_to_experts_sum,
)
from muse_kernels.projections.linear import prepare_linear
from muse_kernels.projections.packed import without_rows


def serves_constants(
    *,
    branch_epsilon: float,
    stream_epsilon: float,
    expert_input_epsilon: float,
    router_multiplier: float,
    route_scale: float,
) -> bool:
    """Whether a model's norms and router have the constants that are compiled into the kernels."""
    return (
        math.isclose(branch_epsilon, BRANCH_EPSILON.value)
        and math.isclose(stream_epsilon, STREAM_EPSILON.value)
        and math.isclose(expert_input_epsilon, EXPERT_INPUT_EPSILON.value)
        and math.isclose(router_multiplier, ROUTER_MULTIPLIER.value)
        and math.isclose(route_scale, 1.0)
    )


class ResidualStep(NamedTuple):
    """FP32 `[hidden]` each: a branch is normed and mixed into the stream, which is normed for the next block."""

    branch_gain: torch.Tensor | None  # None if the branch's norm has no weight
    stream_share: torch.Tensor
    branch_share: torch.Tensor
    next_gain: torch.Tensor


def _less_one(gain: torch.Tensor) -> torch.Tensor:
    """The result is BF16, as an epilogue needs it, wherever that loses nothing."""
    offset = gain - 1
    return offset.bfloat16() if torch.equal(offset.bfloat16().float(), offset) else offset


def _boundary(step: ResidualStep) -> Boundary:
    pre_norm = _less_one(step.next_gain)
    post_norm = torch.zeros_like(pre_norm) if step.branch_gain is None else _less_one(step.branch_gain)
    return Boundary(post_norm, step.stream_share, step.branch_share, pre_norm)


class ServedLayer:
    """One rank's layer from the attention's output on. It shares the matrices and the experts that it is given.

    `router [all experts, hidden]`, `router_bias [all experts]` and `expert_input_gain [the experts' width]` are FP32.
    This rank's experts have the ids from `first_expert` on.
    """

    def __init__(
        self,
        *,
        after_attention: ResidualStep,
        router: torch.Tensor,
        router_bias: torch.Tensor,
        top_k: int,
        pooler: ServedMatrix,
        expert_input_gain: torch.Tensor,
        experts: ServedExperts,
        first_expert: int,
        unpooler: ServedMatrix,
        after_experts: ResidualStep,
    ) -> None:
        self.prepared = SplitWeights(
            after_attention=_boundary(after_attention),
            router=without_rows(prepare_linear(router)),
            pooler=pooler.prepared,
            routing=Routing(router_bias, expert_input_gain),
            top_k=top_k,
            first_expert=router.new_tensor([first_expert], dtype=torch.int32),
            local_experts=experts.count,
            experts=experts.prepared,
            unpooler=unpooler.prepared,
            after_experts=_boundary(after_experts),
        )

    def serves(self, tokens: int) -> bool:
        """Whether a batch of that size may be given to the layer."""
        return serves(tokens, self.prepared)

    def up_to_experts_sum(
        self, stream: torch.Tensor, attended: torch.Tensor, shared_pooler: SharedPooler | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """FP32 `stream` and BF16 `attended [tokens, hidden]` -> this rank's experts' BF16 output, and the new stream.

        `attended` is summed over the ranks already. `shared_pooler` takes the place of the whole pooler's product.
        """
        with launching_on(stream.device):
            return up_to_experts_sum(stream.contiguous(), attended.contiguous(), self.prepared, shared_pooler)

    def after_experts_sum(self, stream: torch.Tensor, mixed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """That stream, and that output summed over the ranks -> the next attention's BF16 input, and the new stream."""
        with launching_on(stream.device):
            return after_experts_sum(stream, mixed, self.prepared)

    def after_unpooler(self, stream: torch.Tensor, unpooled: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """As `after_experts_sum`, where the ranks have made the unpooler's BF16 product `[tokens, hidden]` together."""
        with launching_on(stream.device):
            return after_unpooler(stream, unpooled.contiguous(), self.prepared)
