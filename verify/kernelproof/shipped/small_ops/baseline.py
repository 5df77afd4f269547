"""PyTorch's own fused operators, where it has them."""

import torch
import torch.nn.functional as F

from kernelproof.plugin.problem import Data
from kernelproof.shipped.small_ops.cases import HEAD_DIM


def rope_angles(data: Data) -> torch.Tensor:
    exponents = torch.arange(0, HEAD_DIM, 2, device=data["positions"].device) / HEAD_DIM
    return data["positions"][:, :, None, None] * 10_000.0**-exponents


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None).transpose(1, 2)


def call(data: Data) -> tuple[torch.Tensor, ...]:
    if data["op"] == "rmsnorm":
        x = data["x"]
        norms = torch.linalg.vector_norm(x, dim=2, dtype=torch.float32)
        return F.rms_norm(x, x.shape[2:], data["weight"], 1e-5), (norms.square() / x.shape[2] + 1e-5).rsqrt()
    if data["op"] == "rope":
        turns = torch.polar(torch.ones_like(angles := rope_angles(data)), angles)
        pairs = (torch.view_as_complex(data[x].float().unflatten(3, (-1, 2))) for x in "qk")
        return tuple(torch.view_as_real(x * turns).flatten(3).bfloat16() for x in pairs)
    if data["op"] == "prefill":
        return (_attention(data["q"], data["k"], data["v"]),)
    lengths, (k, v) = data["lengths"], (data[f"{x}_cache"] for x in "kv")
    rows = lengths.long()[:, None, None, None].expand_as(data["k"])
    is_visible = torch.arange(k.shape[1], device=k.device) <= lengths[:, None, None, None]
    return _attention(
        data["q"], k.scatter_(1, rows, data["k"]), v.scatter_(1, rows, data["v"]), is_visible
    ), lengths + 1
