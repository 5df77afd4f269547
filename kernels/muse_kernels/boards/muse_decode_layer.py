"""The layer board's entry points."""

from typing import Any

import torch

from muse_kernels.attention.problem import attention_arguments
from muse_kernels.layer.decoder import LayerWeights, decoder_layer, prepare_layer
from muse_kernels.moe.experts import prepare_experts
from muse_kernels.moe.problem import expert_matrices


def prepare(weights: dict[str, torch.Tensor]) -> LayerWeights:
    gate_up, down = (expert_matrices(weights, name, len(weights[name])) for name in ("w13", "w2"))
    return prepare_layer(weights, prepare_experts(gate_up, down, weights["post_expert_norm"]))


def kernel_fn(data: dict[str, Any], state: LayerWeights) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    cache, rule = attention_arguments(data)
    return decoder_layer(data["attn_input"], data["stream"], cache, rule, data["local_start"], state)
