"""The MoE board's entry points."""

from typing import Any

import torch

from muse_kernels.moe.experts import PreparedExperts, prepare_experts, routed_experts
from muse_kernels.moe.problem import Routes, expert_matrices

LOCAL_EXPERTS = 32  # the board hands over all 256, of which this GPU owns the first


def prepare(weights: dict[str, torch.Tensor]) -> PreparedExperts:
    gate_up, down = (expert_matrices(weights, name, LOCAL_EXPERTS) for name in ("w13", "w2"))
    return prepare_experts(gate_up, down, weights["post_norm_w"])


def kernel_fn(data: dict[str, Any], state: PreparedExperts) -> torch.Tensor:
    return routed_experts(data["hidden_states"], Routes(data["topk_ids"], data["topk_weights"]), state)
