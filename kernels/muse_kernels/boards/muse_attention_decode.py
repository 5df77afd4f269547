"""The attention board's entry point."""

from typing import Any

import torch

from muse_kernels.attention.attention import gated_attention
from muse_kernels.attention.problem import attention_arguments


def kernel_fn(data: dict[str, Any]) -> torch.Tensor:
    return gated_attention(data["qkv"], *attention_arguments(data))
