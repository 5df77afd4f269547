# okc: problem=paged_gqa
"""One GPU's attention heads of gpt-oss-120b and Qwen3-235B-A22B, after their norms and RoPE.

`kernel_fn(data)` gets BF16 `q`, `k` and `v` of `[requests, new tokens, heads, 64 or 128]`. It stores the keys and
values in the rows `cache_loc` of `k_cache` and `v_cache`, and returns causal attention over the cache, in the form of
`q`.

The caches are BF16 or E4M3 `[pages, page size, KV heads, head size]`. A stored value times `k_scale` or `v_scale` is
the real one, and for BF16 these are 1. `page_table` has each request's pages, and `seq_lens` its cached tokens.
`config["sm_scale"]` multiplies the scores. A token sees the last `config["window"]` positions, itself included, or all
for 0. `sinks` is None, or for each query head a score that joins the softmax and has no value. `cache_seqlens`,
`cu_seqlens_q` and `scheduler_metadata` are for FlashAttention 3.

With a BF16 cache, the relative L2 error may be 0.01. With E4M3 it may be 0.015 plus 2.5 times the error that E4M3
queries would cause, from 0.03 to 0.15. A head's row may have five times that.
"""

from typing import Any

import torch


def stored_and_gathered(data: dict[str, Any], name: str) -> torch.Tensor:
    cache, scale = data[f"{name}_cache"], data[f"{name}_scale"]
    new = (data[name].float() / scale).to(cache.dtype).view(torch.uint8).flatten(0, 1)
    cache.view(torch.uint8).flatten(0, 1).index_copy_(0, data["cache_loc"], new)
    return cache.view(torch.uint8)[data["page_table"]].view(cache.dtype).flatten(1, 2).float() * scale


def kernel_fn(data: dict[str, Any]) -> torch.Tensor:
    q, window, (keys, values) = data["q"], data["config"]["window"], (stored_and_gathered(data, x) for x in "kv")
    positions = data["seq_lens"][:, None] + torch.arange(q.shape[1], device=q.device)
    age = positions[:, :, None, None] - torch.arange(keys.shape[1], device=q.device)
    is_hidden = (age < 0) | (age >= (window or keys.shape[1]))

    scores = torch.einsum("blhgd,bwhd->blhgw", q.float().unflatten(2, (keys.shape[2], -1)), keys).flatten(2, 3)
    scores = (scores * data["config"]["sm_scale"]).masked_fill(is_hidden, -torch.inf)
    if data["sinks"] is not None:
        scores = torch.cat([scores, data["sinks"].float().expand(*q.shape[:3])[..., None]], dim=3)
    weights = scores.softmax(dim=3)[..., : keys.shape[1]].unflatten(2, (keys.shape[2], -1))
    return torch.einsum("blhgw,bwhd->blhgd", weights, values).flatten(2, 3).bfloat16().contiguous()
