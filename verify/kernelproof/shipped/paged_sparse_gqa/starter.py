# okc: problem=paged_sparse_gqa
"""Each query attends to a list of positions in its request's paged cache. Gives BF16 `[m, q_heads, dim]`, and `counts`.

| Input | Value |
| --- | --- |
| `q` | BF16 `[m, q_heads, dim]` |
| `indices`, `request`, `valid` | int32 `[m, entries]`, `[m]` and `[m]` |
| `page_table`, `lengths` | int32 `[requests, pages]` and `[requests]` |
| `k`, `v` | E4M3 codes as uint8 `[pool, block, kv_heads, dim]` |
| `k_scale`, `v_scale` | FP32 `[pool, kv_heads]` |
| `block`, `scale` | An integer and a float |

An entry takes part if its query is valid and its index lies within the request's length. int32 `counts [m]` says how
many do, exactly. A repeated index counts each time, and a query with none gets zeros.

A floating or packed input of two or more dimensions may be a strided view. Outputs are contiguous. A floating one may
have a relative L2 error of 0.01 and, outside the timed workloads, five times that in a row.
"""

from typing import Any

import torch


def entries_taking_part(data: dict[str, Any]) -> torch.Tensor:
    indices, lengths = data["indices"], data["lengths"][data["request"]]
    return (data["valid"] != 0)[:, None] & (indices >= 0) & (indices < lengths[:, None])


def kernel_fn(data: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    takes_part, block = entries_taking_part(data), data["block"]
    indices = data["indices"].where(takes_part, 0)
    pages, offsets = data["page_table"][data["request"][:, None], indices // block], indices % block
    keys = data["k"][pages, offsets].view(torch.float8_e4m3fn).float() * data["k_scale"][pages][..., None]
    values = data["v"][pages, offsets].view(torch.float8_e4m3fn).float() * data["v_scale"][pages][..., None]
    queries = data["q"].float().unflatten(1, (keys.shape[2], -1))
    scores = torch.einsum("mhgd,mshd->mhgs", queries, keys) * data["scale"]
    weights = scores.masked_fill(~takes_part[:, None, None], -torch.inf).softmax(dim=3).nan_to_num(0)
    output = torch.einsum("mhgs,mshd->mhgd", weights, values).flatten(1, 2).bfloat16()
    return output, takes_part.sum(dim=1, dtype=torch.int32)
