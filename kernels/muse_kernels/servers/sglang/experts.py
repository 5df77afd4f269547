"""Muse Spark's NVFP4 experts. They are repacked in place of SGLang's layout, and serve every batch."""

from collections.abc import Callable
from typing import Any

import torch

from muse_kernels.api.checks import BF16
from muse_kernels.api.expert_weights import ExpertWeights, Nvfp4Weight
from muse_kernels.api.serving.experts import (
    UNSERVED_SCALES,
    ServedExperts,
    serves_nvfp4_group,
    serves_post_norm,
    serves_scales,
    shape_obstacle,
)
from muse_kernels.servers.modules import keep_in, modules_named, ours_in
from muse_kernels.servers.obstacles import Obstacle, obstacle_among
from muse_kernels.servers.sglang.features import feature_obstacle, holds_on_every_rank

MATRICES, TENSORS = ("gate_up_proj", "down_proj"), ("", "_weight_scale", "_weight_scale_2")


def _weights(layer: Any) -> ExpertWeights:
    gate_up, down = (Nvfp4Weight(*(getattr(layer, name + part).data for part in TENSORS)) for name in MATRICES)
    return ExpertWeights(gate_up, down)


def _obstacle(layer: Any) -> str | None:
    """Of experts that still have the checkpoint's tensors."""
    widths, norm = (layer.hidden_size, layer.intermediate_size_per_partition), layer.post_expert_norm
    if not (layer.use_marlin and layer.params_dtype == BF16 and getattr(layer, "expert_tp_size", 1) == 1):
        return "they are not whole experts with BF16 activations on the Marlin backend"
    if obstacle := shape_obstacle(layer.num_local_experts, *widths, layer.top_k):
        return obstacle
    if type(norm).__name__ != "MuseSpark1xRMSNormWithInputScale" or not serves_post_norm(norm.eps):
        return "the norm after them is not Muse Spark's"
    if not serves_nvfp4_group(layer.quant_config.group_size):
        return f"{layer.quant_config.group_size} weights share a scale"
    return None if holds_on_every_rank(serves_scales(_weights(layer))) else UNSERVED_SCALES


def _repacked(layer: Any) -> ServedExperts:
    gain = layer.post_expert_norm._get_effective_weight().detach()
    return ServedExperts(_weights(layer), top_k=layer.top_k, post_norm_gain=gain)


def process_weights(original: Callable[..., None], method: Any, layer: Any) -> None:
    """Keeps the prepared experts in the layer, or else the reason why they are SGLang's."""
    if ours_in(layer) is None and type(layer).__name__ == "MuseSpark1xFp4Experts":
        obstacle = feature_obstacle("experts", layer.down_proj.device) or _obstacle(layer)
        torch.cuda.empty_cache()  # the last layer's originals; carved up for small tensors, they could never be freed
        keep_in(layer, obstacle or _repacked(layer))
        for name in () if obstacle else (name + part for name in MATRICES for part in TENSORS):
            delattr(layer, name)
    if not prepared_in(layer):
        original(method, layer)


def prepared_in(layer: Any) -> ServedExperts | None:
    return None if isinstance(held := ours_in(layer), str) else held


def adopt(model: torch.nn.Module) -> Obstacle:
    """The weights were taken while they were loaded."""
    layers = modules_named(model, "MuseSpark1xFp4Experts")
    if not layers:
        return "the model has no NVFP4 experts of Muse Spark"
    return obstacle_among([None if prepared_in(layer) else ours_in(layer) or "they are not NVFP4" for layer in layers])


def forward(
    original: Callable[..., torch.Tensor],
    layer: Any,
    hidden_states: torch.Tensor,
    topk_scores: torch.Tensor,
    topk_ids: torch.Tensor,
    post_expert_norm: Any,
    pre_expert_norm: Any = None,
) -> torch.Tensor:
    if not (experts := prepared_in(layer)):
        return original(layer, hidden_states, topk_scores, topk_ids, post_expert_norm, pre_expert_norm)
    if not len(hidden_states):
        return torch.empty_like(hidden_states)
    x = hidden_states if pre_expert_norm is None else pre_expert_norm(hidden_states)
    return experts(x, topk_ids, topk_scores, first_expert=layer.local_expert_offset)


METHOD = "layers.muse_spark.muse_spark_nvfp4_moe.MuseSparkNvFp4FusedMoEMethod"
HOOKS = {
    f"{METHOD}.process_weights_after_loading": process_weights,
    "layers.muse_spark.muse_spark_fp4_moe.MuseSpark1xFp4Experts._forward_marlin": forward,
}
RELIES_ON = (
    f"{METHOD}.create_weights",
    "layers.muse_spark.muse_spark_fp4_moe.MuseSpark1xFp4Experts.forward",
    "layers.muse_spark.muse_spark_layers.MuseSpark1xRMSNorm",
    "layers.muse_spark.muse_spark_layers.MuseSpark1xRMSNormWithInputScale",
)
