# okc: problem=int4_swiglu_experts
"""SwiGLU experts with INT4 weights. Gives BF16 `[m, width]`, and int32 `offsets [experts + 1]` and `order [m * top_k]`.

| Input | Value |
| --- | --- |
| `tokens` | BF16 `[m, width]` |
| `expert_ids`, `route_weights` | int32 and FP32 `[m, top_k]`. A token may name an expert twice, and both edges count. |
| `gate`, `up`, `down` | uint8 `[experts, inner, width / 2]`, likewise, and `[experts, width, inner / 2]` |
| `gate_scales`, `up_scales`, `down_scales` | FP32, one for 32 input channels |

A byte has an even channel in its low nibble and the next in its high one, in two's complement. Weights, each product
and the activation are rounded to BF16. `order` is the stable sort of the edges by expert, and `offsets` the prefix sums
of the experts' counts. Both must be exact.

A floating or packed input of two or more dimensions may be a strided view. Outputs are contiguous. A floating one may
have a relative L2 error of 0.01 and, outside the timed workloads, five times that in a row.
"""

import itertools
from typing import Any

import torch
import torch.nn.functional as F


def decoded(packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    packed = packed.view(torch.int8)
    codes = torch.stack([packed << 4 >> 4, packed >> 4], dim=3).view(*scales.shape, 32)
    return (codes * scales[..., None]).bfloat16().flatten(2)


def run_experts(rows: torch.Tensor, offsets: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
    outputs = []
    for (start, end), gate, up, down in zip(itertools.pairwise(offsets.tolist()), *weights, strict=True):
        if end > start:
            x = rows[start:end]
            outputs.append(F.linear((F.silu(F.linear(x, gate).float()) * F.linear(x, up)).bfloat16(), down))
    return torch.cat(outputs)


def kernel_fn(data: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    tokens, top_k = data["tokens"], data["expert_ids"].shape[1]
    sorted_ids, order = data["expert_ids"].flatten().sort(stable=True)
    experts = torch.arange(len(data["gate"]) + 1, dtype=torch.int32, device=tokens.device)
    offsets, owners = torch.searchsorted(sorted_ids, experts, out_int32=True), order // top_k
    weights = [decoded(data[name], data[f"{name}_scales"]) for name in ("gate", "up", "down")]
    weighted = run_experts(tokens[owners], offsets, *weights) * data["route_weights"].flatten()[order, None]
    output = weighted.new_zeros(tokens.shape).index_add_(0, owners, weighted)
    return output.bfloat16(), offsets, order.int()
