# okc: problem=muse_moe_w4a16
"""One GPU's routed experts: each token chose 8 of 256, and this GPU owns the first 32.

`prepare(weights)` gets NVFP4 matrices of all 256: `w13` (the gate's rows, then the up projection's) and `w2`, each as
packed codes with E4M3 block scales `_sf` and a global scale `_gs`, and the norm's `post_norm_w`. `import nvfp4` gives
their format. `kernel_fn(data, state)` gets BF16 `hidden_states [m, 4096]`, int32 `topk_ids [m, 8]` and FP32
`topk_weights [m, 8]`, and returns BF16 `[m, 4096]`.

The relative L2 error may be 0.015, and five times that in a row.
"""

from typing import Any

import nvfp4
import torch

LOCAL_EXPERTS = 32
Tensors = dict[str, torch.Tensor]


def rms(x: torch.Tensor, epsilon: float = 1e-5) -> torch.Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + epsilon)


def dense_experts(weights: Tensors, name: str) -> torch.Tensor:
    parts = (weights[name + part][:LOCAL_EXPERTS] for part in ("", "_sf", "_gs"))
    return torch.stack([nvfp4.dequantize(*expert) for expert in zip(*parts, strict=True)])


def experts(x: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor, state: Tensors) -> torch.Tensor:
    """Every local expert sees every token, and counts for those that chose it."""
    gate, up = (x.float() @ state["w13"].mT).chunk(2, dim=2)
    y = (gate * gate.sigmoid() * up) @ state["w2"].mT * (1 + state["post_norm_w"].float())
    is_chosen = ids == torch.arange(LOCAL_EXPERTS, device=x.device)[:, None, None]
    return ((is_chosen * shares).sum(dim=2, keepdim=True) * rms(y, 1e-8)).sum(dim=0)


def prepare(weights: Tensors) -> Tensors:
    return {name: dense_experts(weights, name) for name in ("w13", "w2")} | {"post_norm_w": weights["post_norm_w"]}


def kernel_fn(data: dict[str, Any], state: Tensors) -> torch.Tensor:
    return experts(data["hidden_states"], data["topk_ids"], data["topk_weights"], state).bfloat16()
