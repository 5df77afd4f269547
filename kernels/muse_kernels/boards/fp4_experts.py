"""The entry points of the board of 4-bit experts."""

from typing import Any

import torch

from muse_kernels.moe.experts import PreparedExperts, prepare_experts, routed_experts
from muse_kernels.moe.mxfp4 import nvfp4_from_mxfp4
from muse_kernels.moe.problem import Activation, Matrices, Routes, expert_matrices, with_row_terms


def _matrices(weights: dict[str, torch.Tensor], name: str) -> Matrices:
    if f"{name}_gs" in weights:
        return expert_matrices(weights, name, len(weights[name]))
    return with_row_terms(nvfp4_from_mxfp4(name, weights[name], weights[f"{name}_sf"]), weights[f"{name}_bias"])


def prepare(weights: dict[str, torch.Tensor]) -> dict[str, PreparedExperts]:
    models = [name.removesuffix(".w2") for name in weights if name.endswith(".w2")]
    return {
        model: prepare_experts(_matrices(weights, f"{model}.w13"), _matrices(weights, f"{model}.w2"), post_norm=None)
        for model in models
    }


def kernel_fn(data: dict[str, Any], state: dict[str, PreparedExperts]) -> torch.Tensor:
    config = data["config"]
    experts = state[config["model"]]._replace(
        activation=Activation(config["alpha"], config["limit"], config["up_offset"])
    )
    return routed_experts(data["hidden_states"], Routes(data["topk_ids"], data["topk_weights"]), experts)
