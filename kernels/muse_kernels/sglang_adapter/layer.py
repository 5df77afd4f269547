"""All of a Muse Spark layer that follows its attention, fused between SGLang's collectives."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from muse_kernels.api.checks import BF16
from muse_kernels.api.streams import launching_on
from muse_kernels.layer.boundary import BRANCH_EPSILON, STREAM_EPSILON, Boundary
from muse_kernels.layer.routing import EXPERT_INPUT_EPSILON, ROUTER_MULTIPLIER, Routing
from muse_kernels.layer.split import SplitWeights, after_experts_sum, serves, up_to_experts_sum
from muse_kernels.projections.linear import prepare_linear
from muse_kernels.projections.packed import without_rows
from muse_kernels.sglang_adapter.experts import prepared_in
from muse_kernels.sglang_adapter.linear import is_shared_out, packed_of
from muse_kernels.sglang_adapter.modules import keep_in, modules_named, ours_in


def _gain(norm: Any) -> torch.Tensor:
    return norm._get_effective_weight().detach().float()


def _gain_less_one(norm: Any) -> torch.Tensor:
    """In BF16, as an epilogue needs it, wherever that loses nothing."""
    offset = _gain(norm) - 1
    return offset.bfloat16() if torch.equal(offset.bfloat16().float(), offset) else offset


def _boundary(post_norm: Any, gate: Any, pre_norm: Any) -> Boundary:
    after = _gain_less_one(pre_norm)
    before = _gain_less_one(post_norm) if post_norm.has_weight else torch.zeros_like(after)
    return Boundary(before, gate._alpha.flatten(), gate._beta.flatten(), after)


def _obstacle(layer: Any) -> str | None:
    moe = layer.mlp
    constants = (
        (layer.post_attn_norm.eps, BRANCH_EPSILON.value),
        (layer.pre_feedforward_layernorm.eps, STREAM_EPSILON.value),
        (moe.pre_expert_norm.eps, EXPERT_INPUT_EPSILON.value),
        (moe.router_multiplier, ROUTER_MULTIPLIER.value),
        (moe.route_scale, 1.0),
    )
    if moe.pre_expert_proj is None or not all(itertools.starmap(math.isclose, constants)):
        return "its norms or its router are not configured as Muse Spark's"
    if is_shared_out(moe):
        return f"it shares the pooler and the unpooler out among {moe.tp_size} ranks, and so reads less than we would"
    if not (
        prepared_in(moe.experts) and packed_of(moe.pre_expert_proj.weight) and packed_of(moe.post_expert_proj.weight)
    ):
        return "it needs linear and experts to be ours"
    return None


def _split_weights(layer: Any, following: Any) -> SplitWeights:
    moe, experts = layer.mlp, prepared_in(layer.mlp.experts)
    pooler, unpooler = packed_of(moe.pre_expert_proj.weight), packed_of(moe.post_expert_proj.weight)
    assert experts and pooler and unpooler
    return SplitWeights(
        after_attention=_boundary(
            layer.post_attn_norm, layer.post_attention_residual_gate, layer.pre_feedforward_layernorm
        ),
        router=without_rows(prepare_linear(moe.gate.weight.data)),
        pooler=pooler,
        routing=Routing(moe.gate.e_score_correction_bias, _gain(moe.pre_expert_norm)),
        top_k=moe.top_k,
        first_expert=pooler.rows.new_tensor([moe.experts.local_expert_offset], dtype=torch.int32),
        local_experts=moe.experts.num_local_experts,
        experts=experts,
        unpooler=unpooler,
        after_experts=_boundary(
            layer.post_feedforward_layernorm, layer.post_feedforward_residual_gate, following.input_layernorm
        ),
    )


def adopt(model: torch.nn.Module) -> str | None:
    """The last layer ends in another way in each release, so it keeps SGLang's steps between our products."""
    layers = modules_named(model, "MuseSpark1xDecoderLayer")
    pairs = [(layer, following) for layer, following in itertools.pairwise(layers) if layer.is_moe_layer]
    if not pairs:
        return "the model has no MoE layers of Muse Spark"
    if obstacle := next(filter(None, (_obstacle(layer) for layer, _ in pairs)), None):
        return obstacle
    for layer, following in pairs:
        keep_in(layer, _split_weights(layer, following))
    return None


def forward(
    original: Callable[..., tuple[torch.Tensor, torch.Tensor]],
    layer: Any,
    positions: torch.Tensor,
    stream: torch.Tensor,
    attn_input: torch.Tensor,
    forward_batch: Any,
    *rest: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    from sglang.srt.models.muse_spark import tensor_model_parallel_all_reduce

    weights = ours_in(layer)
    if not (weights and serves(len(stream), weights) and attn_input.dtype == BF16):
        return original(layer, positions, stream, attn_input, forward_batch, *rest)
    attended = layer.self_attn(positions, attn_input, forward_batch)  # which ends with the first collective
    with launching_on(stream.device):
        mixed, stream = up_to_experts_sum(stream.contiguous(), attended.contiguous(), weights)
        if layer.mlp.tp_size > 1:
            mixed = tensor_model_parallel_all_reduce(mixed)
        next_input, stream = after_experts_sum(stream, mixed, weights)
    return stream, next_input


HOOKS = {"models.muse_spark.MuseSpark1xDecoderLayer.forward": forward}
