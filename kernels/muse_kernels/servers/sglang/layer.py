"""All of a Muse Spark layer that follows its attention, fused between SGLang's collectives.

SGLang 1.0.1 shares the pooler's and the unpooler's products out among the ranks: by slices of the matrices when it
decodes, and by tokens in a long prefill. There its own functions do that, with our products inside them.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from muse_kernels.api.checks import BF16
from muse_kernels.api.serving.layer import ResidualStep, ServedLayer, SharedPooler, serves_constants
from muse_kernels.servers.modules import keep_in, modules_named, ours_in
from muse_kernels.servers.sglang.experts import prepared_in
from muse_kernels.servers.sglang.linear import is_shared_out, packed_of


def _gain(norm: Any) -> torch.Tensor:
    return norm._get_effective_weight().detach().float()


def _residual_step(post_norm: Any, gate: Any, pre_norm: Any) -> ResidualStep:
    return ResidualStep(
        branch_gain=_gain(post_norm) if post_norm.has_weight else None,
        stream_share=gate._alpha.flatten(),
        branch_share=gate._beta.flatten(),
        next_gain=_gain(pre_norm),
    )


def _obstacle(layer: Any) -> str | None:
    moe = layer.mlp
    has_our_constants = serves_constants(
        branch_epsilon=layer.post_attn_norm.eps,
        stream_epsilon=layer.pre_feedforward_layernorm.eps,
        expert_input_epsilon=moe.pre_expert_norm.eps,
        router_multiplier=moe.router_multiplier,
        route_scale=moe.route_scale,
    )
    if moe.pre_expert_proj is None or not has_our_constants:
        return "its norms or its router are not configured as Muse Spark's"
    if not (
        prepared_in(moe.experts) and packed_of(moe.pre_expert_proj.weight) and packed_of(moe.post_expert_proj.weight)
    ):
        return "it needs linear and experts to be ours"
    return None


def _served_layer(layer: Any, following: Any) -> ServedLayer:
    moe, experts = layer.mlp, prepared_in(layer.mlp.experts)
    pooler, unpooler = packed_of(moe.pre_expert_proj.weight), packed_of(moe.post_expert_proj.weight)
    assert experts and pooler and unpooler
    return ServedLayer(
        after_attention=_residual_step(
            layer.post_attn_norm, layer.post_attention_residual_gate, layer.pre_feedforward_layernorm
        ),
        router=moe.gate.weight.data,
        router_bias=moe.gate.e_score_correction_bias,
        top_k=moe.top_k,
        pooler=pooler,
        expert_input_gain=_gain(moe.pre_expert_norm),
        experts=experts,
        first_expert=moe.experts.local_expert_offset,
        unpooler=unpooler,
        after_experts=_residual_step(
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
        keep_in(layer, _served_layer(layer, following))
    return None


def _shared_pooler(moe: Any, x: torch.Tensor) -> SharedPooler | None:
    """Returns None where each rank would multiply all of a batch like `x` by the whole pooler."""
    from sglang.srt.models import muse_spark

    if moe.tp_size == 1 or not hasattr(muse_spark, "glue"):
        return None
    pooler = moe.pre_expert_proj.weight
    if is_shared_out(moe) and muse_spark.gemm_ag_supported(workspace := muse_spark.muse_workspace(), x, pooler):
        return functools.partial(muse_spark.gemm_ag, workspace, weight=pooler)
    if muse_spark.glue._row_split_group(x) is not None:
        return functools.partial(muse_spark.glue.sliced_prefill_projection, weight=pooler)
    return None


def _after_shared_unpooler(layer: Any, stream: torch.Tensor, mixed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    from sglang.srt.models.muse_spark import all_gather_norm_residual, muse_workspace

    unpooled = layer.mlp._reduce_and_unpool(mixed)
    if unpooled.shape == stream.shape:
        return ours_in(layer).after_unpooler(stream, unpooled)
    # It is only this rank's slice. One kernel of SGLang's gathers the others and takes the residual step.
    return all_gather_norm_residual(muse_workspace(), unpooled, stream, **layer._fused_ffn_boundary.jit_kernel_kwargs())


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

    ours = ours_in(layer)
    if not (ours and ours.serves(len(stream)) and attn_input.dtype == BF16):
        return original(layer, positions, stream, attn_input, forward_batch, *rest)
    attended = layer.self_attn(positions, attn_input, forward_batch)  # which ends with the first collective
    shared_pooler = _shared_pooler(layer.mlp, attended)
    mixed, stream = ours.up_to_experts_sum(stream, attended, shared_pooler)
    if shared_pooler:
        next_input, stream = _after_shared_unpooler(layer, stream, mixed)
    else:
        next_input, stream = ours.after_experts_sum(stream, tensor_model_parallel_all_reduce(mixed))
    return stream, next_input


HOOKS = {"models.muse_spark.MuseSpark1xDecoderLayer.forward": forward}
RELIES_ON = (
    "models.muse_spark.MuseSpark1xDecoderLayer.__init__",
    "models.muse_spark.MuseSpark1xMoE",
    "models.muse_spark.MuseSpark1xRouter",
    "layers.muse_spark.fused.glue._row_split_group",
    "layers.muse_spark.muse_spark_layers.MuseSpark1xRMSNorm",
    "layers.muse_spark.muse_spark_layers.MuseSpark1xNormPreservingResidualConnection",
)
