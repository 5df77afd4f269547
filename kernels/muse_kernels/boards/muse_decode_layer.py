"""The layer board's entry points."""

from typing import Any

import torch

from muse_kernels.attention.problem import attention_arguments
from muse_kernels.layer.decoder import LayerWeights, decoder_layer, prepare_layer


def prepare(weights: dict[str, torch.Tensor]) -> LayerWeights:
    return prepare_layer(weights)


def kernel_fn(data: dict[str, Any], state: LayerWeights) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    cache, rule = attention_arguments(data)
    return decoder_layer(data["attn_input"], data["stream"], cache, rule, data["local_start"], state)
