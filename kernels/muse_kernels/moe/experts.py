"""One GPU's routed experts, with their post-norm and weighted sum."""

import torch

from muse_kernels.hopper.launch import INTERPRETED
from muse_kernels.moe.general import PlanarExperts, general_experts, prepare_planar_experts
from muse_kernels.moe.problem import Nvfp4Matrices, Routes
from muse_kernels.moe.stream.kernel import StreamExperts, prepare_stream_experts, stream_experts

PreparedExperts = StreamExperts | PlanarExperts


def prepare_experts(gate_up: Nvfp4Matrices, down: Nvfp4Matrices, post_norm: torch.Tensor) -> PreparedExperts:
    """Repacks the weights losslessly. `gate_up` has the gate's rows, then the up projection's."""
    gain = 1 + post_norm.float()
    streamed = None if INTERPRETED else prepare_stream_experts(gate_up, down, gain)
    return streamed or prepare_planar_experts(gate_up, down, gain)


def routed_experts(x: torch.Tensor, routes: Routes, weights: PreparedExperts) -> torch.Tensor:
    """BF16 `x [tokens, hidden]` -> the weighted sum over each token's local routes."""
    if isinstance(weights, StreamExperts):
        return stream_experts(x, routes, weights)
    return general_experts(x, routes, weights)
