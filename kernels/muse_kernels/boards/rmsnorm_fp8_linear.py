"""The board's entry point."""

from typing import Any

import torch

from muse_kernels.pipelines.fp8_linear.launches import run_rmsnorm_fp8_linear


def kernel_fn(data: dict[str, Any]) -> torch.Tensor:
    return run_rmsnorm_fp8_linear(**data)
