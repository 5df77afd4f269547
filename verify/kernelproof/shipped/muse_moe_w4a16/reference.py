"""The routed experts in FP32, and the MoE board's bound."""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from kernelproof.plugin.checks import compare, failed
from kernelproof.plugin.problem import Check, Weights
from kernelproof.shipped.challenge import nvfp4
from kernelproof.shipped.muse_attention_decode.reference import rms
from kernelproof.shipped.muse_moe_w4a16.cases import LOCAL_EXPERTS, TOLERANCE


def count_local(local_ids: torch.Tensor) -> tuple[int, int]:
    """The distinct local experts and the local routes. Here and below, ids count from this GPU's first expert."""
    routes = local_ids[local_ids < LOCAL_EXPERTS]
    return len(routes.unique()), len(routes)


class Experts:
    def __init__(self, weights: Weights, post_norm: torch.Tensor) -> None:
        self.gain = 1 + post_norm.float()

        @functools.cache  # 6.4 GB for all 32 experts, and most of a check's time without it
        def matrix(name: str, expert: int) -> torch.Tensor:
            return nvfp4.dequantize(*(weights[name + part][expert] for part in ("", "_sf", "_gs")))

        self.matrix = matrix

    def __call__(self, x: torch.Tensor, local_ids: torch.Tensor, route_weights: torch.Tensor) -> torch.Tensor:
        x = x.float()
        out = torch.zeros_like(x)
        for expert in local_ids[local_ids < LOCAL_EXPERTS].unique().tolist():
            tokens, slots = (local_ids == expert).nonzero(as_tuple=True)
            gate, up = (x[tokens] @ self.matrix("w13", expert).T).chunk(2, dim=1)
            y = (F.silu(gate) * up) @ self.matrix("w2", expert).T
            out.index_add_(0, tokens, route_weights[tokens, slots, None] * rms(y * self.gain, epsilon=1e-8))
        return out


def check(expected: torch.Tensor, output: Any) -> list[Check]:
    if not expected.any():
        return [failed("the reference is all zeros, which would check nothing")]
    return compare("output", output, expected, TOLERANCE)
