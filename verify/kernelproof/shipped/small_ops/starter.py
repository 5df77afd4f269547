# okc: problem=small_ops
"""Four small operations of a transformer. `data["op"]` names one, and `kernel_fn(data)` returns a tuple.

| `op` | Inputs | Outputs |
| --- | --- | --- |
| `rmsnorm` | `x [batch, length, width]`, `weight` | The normed `x`, and each row's FP32 factor |
| `rope` | `q`, `k [batch, length, heads, 64]`, `positions` | Both, with adjacent pairs turned |
| `prefill` | `q`, `k`, `v` | Causal attention |
| `decode` | One token's `q`, `k`, `v`; `k_cache`, `v_cache`, `lengths` | Attention, and the new int32 lengths |

`decode` also stores the key and the value. `x`, `q`, `k` and `v` are BF16 and not contiguous. The relative L2 error
may be 0.01, and five times that in a row. Integers and the stored rows must be exact.
"""

from typing import Any

import torch


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, last_seen: torch.Tensor) -> torch.Tensor:
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) / 8
    is_later = torch.arange(k.shape[1], device=k.device) > last_seen
    weights = scores.masked_fill(is_later, -torch.inf).softmax(3)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v.float()).bfloat16().contiguous()


def rope(x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    angles = positions[:, :, None, None] * 10_000.0 ** -(torch.arange(0, 64, 2, device=x.device) / 64)
    even, odd, cos, sin = x[..., 0::2], x[..., 1::2], angles.cos(), angles.sin()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=4).flatten(3).bfloat16()


def kernel_fn(data: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    if data["op"] == "rmsnorm":
        factors = (data["x"].float().square().mean(dim=2) + 1e-5).rsqrt()
        return (data["x"] * factors[..., None] * data["weight"]).bfloat16(), factors
    q, k = data["q"], data["k"]
    if data["op"] == "rope":
        return rope(q, data["positions"]), rope(k, data["positions"])
    if data["op"] == "prefill":
        return (attention(q, k, data["v"], torch.arange(q.shape[1], device=q.device)[:, None]),)
    lengths, requests = data["lengths"], torch.arange(len(q), device=q.device)
    data["k_cache"][requests, lengths], data["v_cache"][requests, lengths] = k[:, 0], data["v"][:, 0]
    return attention(q, data["k_cache"], data["v_cache"], lengths[:, None, None, None]), lengths + 1
