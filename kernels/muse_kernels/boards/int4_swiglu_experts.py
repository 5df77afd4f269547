"""The board's entry point."""

from typing import Any

import torch

from muse_kernels.pipelines.int4_experts.launches import run_int4_swiglu_experts


def kernel_fn(data: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    return run_int4_swiglu_experts(**data)
