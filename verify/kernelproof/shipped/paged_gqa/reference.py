"""Ordinary paged attention in FP32, and the board's checks."""

from typing import Any

import torch

from kernelproof.plugin.checks import compare
from kernelproof.plugin.problem import Check, Data
from kernelproof.shipped.muse_attention_decode.reference import (
    E4M3,
    cache_rows,
    fp8_tolerance,
    new_positions,
    read_cache,
    stored_entries,
)
from kernelproof.shipped.paged_gqa.cases import BF16_TOLERANCE, STORED_TOLERANCES


def attention(data: Data, queries: torch.Tensor, stored: dict[str, torch.Tensor]) -> torch.Tensor:
    """`stored` has the new keys and values as they are in the cache."""
    lengths, window, kv_heads = data["seq_lens"].long(), data["config"]["window"], data["k"].shape[2]
    oldest = (lengths - window + 1).clamp_min(0) if window else 0 * lengths
    cached = oldest[:, None] + torch.arange(int((lengths - oldest).max()), device=lengths.device)
    rows, new = cache_rows(data, cached.minimum(lengths[:, None])), new_positions(data)
    old = {x: read_cache(data[f"{x}_cache"], rows, data[f"{x}_scale"]) for x in "kv"}
    keys, values = (torch.cat([old[x], stored[x]], dim=1) for x in "kv")
    age = new[:, :, None] - torch.cat([cached.where(cached < lengths[:, None], new[:, -1:] + 1), new], dim=1)[:, None]
    is_hidden = (age < 0) | (age >= window) if window else age < 0

    scores = torch.einsum("blhgd,bwhd->blhgw", queries.unflatten(2, (kv_heads, -1)), keys) * data["config"]["sm_scale"]
    lse = scores.masked_fill_(is_hidden[:, :, None, None], -torch.inf).logsumexp(dim=4, keepdim=True)
    if data["sinks"] is not None:
        lse = lse.logaddexp(data["sinks"].float().view(kv_heads, -1, 1))
    return torch.einsum("blhgw,bwhd->blhgd", (scores - lse).exp(), values).flatten(2, 3).bfloat16()


def check(data: Data, after: Data, output: Any) -> list[Check]:
    is_fp8, queries = data["k_cache"].dtype == E4M3, data["q"].float()
    stored, checks = dict(zip("kv", stored_entries(data, after), strict=True)), []
    for x, name in (("k", "new keys"), ("v", "new values")):
        checks += compare(name, stored[x], data[x].float(), STORED_TOLERANCES[is_fp8])
    if not all(own.holds for own in checks):
        return checks
    expected, tolerance = attention(data, queries, stored), BF16_TOLERANCE
    if is_fp8:
        tolerance = fp8_tolerance(attention(data, queries.to(E4M3).float(), stored), expected)
    return checks + compare("output", output, expected, tolerance)
