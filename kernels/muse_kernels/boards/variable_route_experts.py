"""The board's entry point."""

from typing import Any

import torch

from muse_kernels.pipelines.routed_experts.launches import run_variable_route_experts


def kernel_fn(data: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    return run_variable_route_experts(**data)
