"""One GPU's routed experts, with their post-norm and weighted sum."""

import torch

from muse_kernels.moe.general import PlanarExperts, general_experts, prepare_planar_experts
from muse_kernels.moe.problem import Nvfp4Matrices, Routes

PreparedExperts = PlanarExperts


def prepare_experts(gate_up: Nvfp4Matrices, down: Nvfp4Matrices, post_norm: torch.Tensor) -> PreparedExperts:
    """Repacks the weights losslessly. `gate_up` has the gate's rows, then the up projection's."""
    return prepare_planar_experts(gate_up, down, 1 + post_norm.float())


def routed_experts(x: torch.Tensor, routes: Routes, weights: PreparedExperts) -> torch.Tensor:
    """BF16 `x [tokens, hidden]` -> the weighted sum over each token's local routes."""
    return general_experts(x, routes, weights)
