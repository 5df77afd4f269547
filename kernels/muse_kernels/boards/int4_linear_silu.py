"""The board's entry point."""

from typing import Any

import torch

from muse_kernels.pipelines.int4_linear.launches import run_int4_linear_silu


def kernel_fn(data: dict[str, Any]) -> torch.Tensor:
    return run_int4_linear_silu(**data)
