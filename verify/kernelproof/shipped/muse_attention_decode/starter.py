# okc: problem=muse_attention_decode
"""Gated grouped-query attention over a paged FP8 cache, for one new token or eight draft tokens of each request.

`kernel_fn(data)` gets BF16 `qkv [batch, q_len, q | k | v | gate]`, with heads of 64, and returns BF16
`[batch, q_len, query heads * 64]`. `data["config"]` has the sizes.

`k_cache` and `v_cache` are E4M3 `[pages, page_size, KV heads, 64]`, to be multiplied by the FP32 `k_scale` and
`v_scale`. Position t of request b is in row `page_table[b, t // page_size] * page_size + t % page_size`, and the
table has -1 past a request's end. `seq_lens` counts the cached tokens, and `cache_seqlens` the new ones too.
`positions` and `cache_loc` give each new token's position and row. The call stores the new keys and values there.

The relative L2 error may be between 0.03 and 0.15, as far as queries rounded to E4M3 need, and five times that for a
token. Every visible key counts.
"""

from typing import Any

import torch


def rms(x: torch.Tensor, epsilon: float = 1e-5) -> torch.Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + epsilon)


def rope(x: torch.Tensor, positions: torch.Tensor, theta: float) -> torch.Tensor:
    if not theta:
        return x
    angles = positions[:, :, None, None].float() * (1 / theta ** (torch.arange(0, 64, 2, device=x.device) / 64))
    even, odd, cos, sin = x[..., 0::2], x[..., 1::2], angles.cos(), angles.sin()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2)


def store(new: torch.Tensor, cache: torch.Tensor, scale: torch.Tensor, rows: torch.Tensor) -> None:
    cache.view(torch.uint8).flatten(0, 1)[rows] = (new / scale).to(cache.dtype).view(torch.uint8).flatten(0, 1)


def fetch(cache: torch.Tensor, scale: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return cache.view(torch.uint8).flatten(0, 1)[rows].view(cache.dtype).float() * scale


def visible_keys(positions: torch.Tensor, key_positions: torch.Tensor, window: int) -> torch.Tensor:
    age = positions[:, :, None] - key_positions[:, None, :]
    return (age >= 0) & (age < window) if window else age >= 0


def attention(qkv: torch.Tensor, data: dict[str, Any]) -> torch.Tensor:
    config, table = data["config"], data["page_table"].long()
    q_heads, kv_heads, page, window = (config[key] for key in ("num_q_heads", "num_kv_heads", "page_size", "window"))
    positions = data["positions"].view(config["batch"], config["q_len"])
    q, k, v, gate = qkv.float().view(*positions.shape, -1, 64).split([q_heads, kv_heads, kv_heads, q_heads], dim=2)
    q, k = (rope(rms(x), positions, config["rope_theta"]) for x in (q, k))
    store(k, data["k_cache"], data["k_scale"], data["cache_loc"])
    store(v, data["v_cache"], data["v_scale"], data["cache_loc"])

    room = table.shape[1] * page
    first = (positions[:, :1] - window + 1).clamp_min(0) if window else 0 * positions[:, :1]
    key_positions = first + torch.arange(window + config["q_len"] - 1 if window else room, device=qkv.device)
    rows = table.gather(1, key_positions.clamp_max(room - 1) // page).clamp_min(0) * page + key_positions % page
    keys, values = (fetch(data[f"{x}_cache"], data[f"{x}_scale"], rows) for x in "kv")
    q = config["sm_scale"] * (config["qk_scale_factor"] * q).bfloat16().float().unflatten(2, (kv_heads, -1))
    scores = torch.einsum("blhgd,bwhd->bhlgw", q, keys)
    scores = scores.masked_fill(~visible_keys(positions, key_positions, window)[:, None, :, None], -torch.inf)
    attended = torch.einsum("bhlgw,bwhd->blhgd", scores.softmax(dim=-1), values)
    return (rms(attended.flatten(2, 3)) * gate.sigmoid()).flatten(2)


def kernel_fn(data: dict[str, Any]) -> torch.Tensor:
    return attention(data["qkv"], data).bfloat16()
