"""The projection board's entry points."""

from typing import Any

import torch

from muse_kernels.projections.linear import LinearWeight, linear, prepare_linear


def prepare(weights: dict[str, torch.Tensor]) -> dict[str, LinearWeight]:
    return {layer: prepare_linear(weight) for layer, weight in weights.items()}


def kernel_fn(data: dict[str, Any], state: dict[str, LinearWeight]) -> torch.Tensor:
    return linear(data["x"], state[data["config"]["layer"]], data["config"]["n"])
