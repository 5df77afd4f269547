# okc: problem=variable_route_experts
"""`silu(sum over a token's edges of edge_weight * (bf16(token @ weight[expert]) + bias[expert]))`, and its tables.

`data` has BF16 `tokens [t, width]` and `weight [experts, width, outputs]`, FP32 `bias [experts, outputs]`, int32
`token_ids` and `expert_ids [edges]`, and FP32 `edge_weights [edges]`. Edges come in no order, and duplicates count each
time. It returns six exact int32 tables, and then BF16 `[t, outputs]`:

| Table | Value |
| --- | --- |
| `counts [experts]`, `offsets [experts + 1]` | Each expert's edges, and their prefix sums |
| `sorted_tokens [edges]` | `token_ids[order]` |
| `order [edges]`, `inverse [edges]` | The stable sort of the edges by expert, and `inverse[order[i]] = i` |
| `token_offsets [t + 1]` | The prefix sums of the tokens' degrees |

A floating or packed input of two or more dimensions may be a strided view. Outputs are contiguous. A floating one may
have a relative L2 error of 0.01 and, outside the timed workloads, five times that in a row.
"""

from typing import Any

import torch
import torch.nn.functional as F


def prefix_sums(ids: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Of how often each id occurs, after those counts."""
    counts = ids.new_zeros(size).index_add_(0, ids, torch.ones_like(ids))
    return counts, F.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))


def run_experts(rows: torch.Tensor, counts: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.cat([x @ own for x, own in zip(rows.split(counts.tolist()), weight, strict=True) if len(x)])


def kernel_fn(data: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    tokens, token_ids, weight = data["tokens"], data["token_ids"], data["weight"]
    counts, offsets = prefix_sums(data["expert_ids"], len(weight))
    sorted_experts, order = data["expert_ids"].sort(stable=True)
    sorted_tokens, places = token_ids[order], torch.arange(len(order), dtype=torch.int32, device=order.device)
    inverse = torch.empty_like(places).scatter_(0, order, places)
    products = run_experts(tokens[sorted_tokens], counts, weight)
    weighted = (products + data["bias"][sorted_experts]) * data["edge_weights"][order, None]
    output = F.silu(weighted.new_zeros(len(tokens), weight.shape[2]).index_add_(0, sorted_tokens, weighted))
    return (
        counts,
        offsets,
        sorted_tokens,
        order.int(),
        inverse,
        prefix_sums(token_ids, len(tokens))[1],
        output.bfloat16(),
    )
