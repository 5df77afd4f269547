"""SGLang's decoder layer, assembled from the kernels that its `forward` launches, in the same order."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F

from kernelproof.plugin.problem import Data, Weights
from kernelproof.shipped.muse_attention_decode.baseline import FlashAttention
from kernelproof.shipped.muse_bf16_proj.baseline import Router
from kernelproof.shipped.muse_bf16_proj.cases import SMALL_BATCH, output_width
from kernelproof.shipped.muse_decode_layer.cases import HIDDEN
from kernelproof.shipped.muse_decode_layer.reference import ROUTER_MULTIPLIER, residual_coefficients
from kernelproof.shipped.muse_moe_w4a16.baseline import MarlinExperts
from kernelproof.shipped.muse_moe_w4a16.cases import EXPERTS, TOP_K


def _norm(weight: torch.Tensor | None, epsilon: float) -> SimpleNamespace:
    """What the fused op reads from one of SGLang's norm modules, whose import needs its whole server."""
    gain = None if weight is None else weight + 1
    return SimpleNamespace(
        hidden_size=HIDDEN, eps=epsilon, has_weight=gain is not None, weight=gain, _get_effective_weight=lambda: gain
    )


def _boundary(post_norm: torch.Tensor | None, gate: torch.Tensor, pre_norm: torch.Tensor) -> Any:
    from sglang.kernels.ops.layernorm.muse_spark_norm_residual import FusedPostNormResidualPreNorm

    alpha, beta = residual_coefficients(gate)
    return FusedPostNormResidualPreNorm(
        _norm(post_norm, 1e-8),
        SimpleNamespace(_alpha=alpha[None], _beta=beta[None], gate=gate, use_stream_gate=True),
        _norm(pre_norm, 1e-5),
        post_norm_is_input_scale=post_norm is not None,
        use_residual_gate=True,
    )


class SglangLayer:
    def __init__(self, weights: Weights) -> None:
        from sglang.kernels.ops.moe.muse_spark_routing import FusedMuseSparkRouting

        self.weights = weights
        # The three parts that an integration audit replaces.
        self.project: Callable[..., torch.Tensor] = self._project
        self.attention: Callable[..., torch.Tensor] = FlashAttention()
        self.experts: Callable[..., torch.Tensor] = MarlinExperts(weights, weights["post_expert_norm"])
        self.after_attention = _boundary(None, weights["attn_residual_gate"], weights["pre_ffn_norm"])
        self.router = Router(weights["router"])
        self.route = FusedMuseSparkRouting(weights["router_bias"], 1.0, ROUTER_MULTIPLIER, 1e-15)
        self.router_stream = torch.cuda.Stream()
        self.pre_expert_gain = weights["pre_expert_norm"] + 1
        self.after_ffn = _boundary(
            weights["post_ffn_norm"], weights["ffn_residual_gate"], weights["next_pre_attn_norm"]
        )

    def _project(self, x: torch.Tensor, name: str, n: int | None = None) -> torch.Tensor:
        return self.router(x) if name == "router" else F.linear(x, self.weights[name][:n])

    def __call__(self, data: Data) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        tokens = len(data["stream"])
        attended = self.attention(self.project(data["attn_input"], "qkv_gate"), data)
        router_dtype = torch.float32 if tokens <= SMALL_BATCH else None
        h, stream, h_fp32 = self.after_attention(data["stream"], self.project(attended, "o"), router_dtype=router_dtype)

        self.router_stream.wait_stream(torch.cuda.current_stream())
        pooled = self.project(h, "pooler")
        with torch.cuda.stream(self.router_stream):
            route_weights, ids = self.route(None, self.project(h if h_fp32 is None else h_fp32, "router"), TOP_K, True)
        torch.cuda.current_stream().wait_stream(self.router_stream)

        x = F.rms_norm(pooled, pooled.shape[1:], self.pre_expert_gain, 1e-5)
        mixed = self.experts(x, (ids - data["local_start"]) % EXPERTS, route_weights)
        columns = output_width("unpooler", tokens, HIDDEN)
        branch = self.project(mixed, "unpooler", columns)
        if columns < HIDDEN:
            branch = F.pad(branch, (0, HIDDEN - columns))
        next_input, stream, _ = self.after_ffn(stream, branch)
        return next_input, stream, ids
