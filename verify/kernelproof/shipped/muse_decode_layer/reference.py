"""The decoder layer in FP32."""

from dataclasses import dataclass

import torch

from kernelproof.plugin.problem import Data, Weights
from kernelproof.shipped.muse_attention_decode.reference import Context, NewTokens, gated_attention, rms
from kernelproof.shipped.muse_bf16_proj.cases import output_width
from kernelproof.shipped.muse_moe_w4a16.cases import EXPERTS
from kernelproof.shipped.muse_moe_w4a16.reference import Experts

ROUTER_MULTIPLIER = 0.1767766952966369
GATE_TEMPERATURE = 0.3


def residual_coefficients(gate: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """alpha for the stream and beta for the branch, which together keep the stream's norm."""
    logit = gate.float() / GATE_TEMPERATURE
    beta = logit.sigmoid()
    return ((-logit).sigmoid() * (1 + beta)).clamp_min(1e-3).sqrt(), beta


def router_scores(h: torch.Tensor, router: torch.Tensor) -> torch.Tensor:
    return (ROUTER_MULTIPLIER * (h.double() @ router.double().T)).sigmoid().float()


@dataclass(frozen=True)
class AfterAttention:
    new: NewTokens
    stream: torch.Tensor
    h: torch.Tensor  # what the router and the pooler read


class Layer:
    """In two halves, because the check goes on from the router with the submission's own choice of experts."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.experts = Experts(weights, weights["post_expert_norm"])
        self.alpha1, self.beta1 = residual_coefficients(weights["attn_residual_gate"])
        self.alpha2, self.beta2 = residual_coefficients(weights["ffn_residual_gate"])

    def _project(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return x.float() @ self.weights[name].float().T

    def _gain(self, name: str) -> torch.Tensor:
        return 1 + self.weights[name].float()

    def qkv(self, data: Data) -> torch.Tensor:
        return self._project(data["attn_input"], "qkv_gate")

    def attention_half(self, data: Data, context: Context, fp8_queries: bool = False) -> AfterAttention:
        new = NewTokens.split(self.qkv(data), data)
        branch = self._project(gated_attention(data, context, new, fp8_queries).flatten(0, 1), "o")
        stream = self.alpha1 * data["stream"] + self.beta1 * rms(branch, epsilon=1e-8)
        return AfterAttention(new, stream, rms(stream) * self._gain("pre_ffn_norm"))

    def biased_scores(self, h: torch.Tensor) -> torch.Tensor:
        """The top 8 of these are the chosen experts."""
        return router_scores(h, self.weights["router"]) + self.weights["router_bias"]

    def expert_half(
        self, before: AfterAttention, ids: torch.Tensor, local_start: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The next attention input and the residual stream."""
        chosen = router_scores(before.h, self.weights["router"]).gather(1, ids.long())
        route_weights = chosen / (chosen.sum(dim=1, keepdim=True) + 1e-15)
        x = rms(self._project(before.h, "pooler")) * self._gain("pre_expert_norm")
        branch = self._project(self.experts(x, (ids - local_start) % EXPERTS, route_weights), "unpooler")
        branch[:, output_width("unpooler", len(x), branch.shape[1]) :] = 0
        stream = self.alpha2 * before.stream + self.beta2 * rms(branch * self._gain("post_ffn_norm"), epsilon=1e-8)
        return (rms(stream) * self._gain("next_pre_attn_norm")).bfloat16(), stream
