"""The board's entry point."""

from typing import Any

import torch

from muse_kernels.pipelines.gated_conv.launches import run_gated_causal_conv


def kernel_fn(data: dict[str, Any]) -> torch.Tensor:
    return run_gated_causal_conv(**data)
