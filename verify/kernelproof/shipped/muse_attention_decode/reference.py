"""Gated grouped-query attention in FP32, and the attention board's bounds.

Shapes: b requests, l new tokens of each, h KV heads, g query heads of each, w cached keys, d = 64.
"""

from dataclasses import dataclass
from typing import Any

import torch

from kernelproof.plugin.checks import compare, relative_error
from kernelproof.plugin.problem import Check, Data
from kernelproof.shipped.muse_attention_decode.cases import HEAD_DIM, LOOSEST_TOLERANCE, NEW_ENTRY_TOLERANCE

E4M3 = torch.float8_e4m3fn


def rms(x: torch.Tensor, epsilon: float = 1e-5) -> torch.Tensor:
    return x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + epsilon)


def rope_angles(positions: torch.Tensor, theta: float) -> torch.Tensor:
    frequencies = 1 / theta ** (torch.arange(0, HEAD_DIM, 2, device=positions.device).float() / HEAD_DIM)
    return positions.float()[..., None] * frequencies


def rope(x: torch.Tensor, positions: torch.Tensor, theta: float) -> torch.Tensor:
    """Turns adjacent pairs of `x [b, l, heads, d]` by `positions [b, l]`. The identity where theta is 0."""
    if not theta:
        return x
    angles = rope_angles(positions, theta)[:, :, None]
    even, odd, cos, sin = x[..., 0::2], x[..., 1::2], angles.cos(), angles.sin()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=-1).flatten(-2)


def new_positions(data: Data) -> torch.Tensor:
    lengths = data["seq_lens"].long()
    return lengths[:, None] + torch.arange(data["config"]["q_len"], device=lengths.device)


def cache_rows(data: Data, positions: torch.Tensor) -> torch.Tensor:
    page = data["k_cache"].shape[1]
    return data["page_table"].long().gather(1, positions // page) * page + positions % page


def as_rows(cache: torch.Tensor) -> torch.Tensor:
    """The cache as `[rows, h, d]` bytes, which every device can index."""
    return cache.view(torch.uint8).flatten(0, 1)


def read_cache(cache: torch.Tensor, rows: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return as_rows(cache)[rows].view(cache.dtype).float() * scale


def stored_entries(data: Data, after: Data) -> tuple[torch.Tensor, torch.Tensor]:
    """The keys and values that an implementation wrote into its copy of the caches."""
    rows = cache_rows(data, new_positions(data))
    return read_cache(after["k_cache"], rows, data["k_scale"]), read_cache(after["v_cache"], rows, data["v_scale"])


@dataclass(frozen=True)
class Context:
    """The cached keys that each request's first new token sees, padded to one length."""

    positions: torch.Tensor  # [b, w]
    present: torch.Tensor  # [b, w]; false in the padding
    rows: torch.Tensor  # [b, w]
    keys: torch.Tensor  # [b, h, w, d]
    values: torch.Tensor

    @classmethod
    def gather(cls, data: Data) -> "Context":
        lengths, window = data["seq_lens"].long(), data["config"]["window"]
        first = (lengths - window + 1).clamp_min(0) if window else torch.zeros_like(lengths)
        positions = first[:, None] + torch.arange(int((lengths - first).max()), device=lengths.device)
        present = positions < lengths[:, None]
        rows = cache_rows(data, torch.where(present, positions, first[:, None]))
        keys, values = (read_cache(data[f"{x}_cache"], rows, data[f"{x}_scale"]).transpose(1, 2) for x in "kv")
        return cls(positions, present, rows, keys.contiguous(), values.contiguous())


@dataclass(frozen=True)
class NewTokens:
    """`qkv` split into heads `[b, l, heads, d]`, with q and k normalised and turned, and k and v as cached."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    gate: torch.Tensor

    @classmethod
    def split(cls, qkv: torch.Tensor, data: Data) -> "NewTokens":
        config, positions = data["config"], new_positions(data)
        q_heads, kv_heads = config["num_q_heads"], config["num_kv_heads"]
        q, k, v, gate = (
            qkv.float().view(*positions.shape, -1, HEAD_DIM).split([q_heads, kv_heads, kv_heads, q_heads], 2)
        )
        q, k = (rope(rms(x), positions, config["rope_theta"]) for x in (q, k))
        k, v = ((x / scale).to(E4M3).float() * scale for x, scale in ((k, data["k_scale"]), (v, data["v_scale"])))
        return cls(q, k, v, gate)


def gated_attention(data: Data, context: Context, new: NewTokens, fp8_queries: bool = False) -> torch.Tensor:
    """`[b, l, query heads * d]`, not yet rounded."""
    config, positions = data["config"], new_positions(data)
    factor = config["qk_scale_factor"]
    q = factor * new.q.to(E4M3).float() if fp8_queries else (factor * new.q).bfloat16().float()
    q = config["sm_scale"] * q.unflatten(2, (config["num_kv_heads"], -1))

    key_positions = torch.cat([context.positions, positions], dim=1)
    present = torch.cat([context.present, torch.ones_like(positions, dtype=torch.bool)], dim=1)
    age = positions[:, :, None] - key_positions[:, None, :]
    visible = present[:, None, :] & (age >= 0)
    if config["window"]:
        visible &= age < config["window"]

    scores = [torch.einsum("blhgd,bhwd->bhlgw", q, keys) for keys in (context.keys, new.k.transpose(1, 2))]
    weights = torch.cat(scores, dim=-1).masked_fill_(~visible[:, None, :, None, :], -torch.inf).softmax(dim=-1)
    on_cached, on_new = weights.split([context.keys.shape[2], config["q_len"]], dim=-1)
    attended = torch.einsum("bhlgw,bhwd->blhgd", on_cached, context.values)
    attended = attended + torch.einsum("bhlgw,bwhd->blhgd", on_new, new.v)
    return (rms(attended.flatten(2, 3)) * new.gate.sigmoid()).flatten(2)


def fp8_tolerance(with_fp8_queries: torch.Tensor, expected: torch.Tensor) -> float:
    """The challenge's rule, which leaves room for the baseline's FP8 queries and weights."""
    return min(LOOSEST_TOLERANCE, max(0.03, 2.5 * relative_error(with_fp8_queries, expected) + 0.015))


def check_new_entries(stored: tuple[torch.Tensor, torch.Tensor], new: NewTokens) -> list[Check]:
    keys, values = stored
    return compare("new keys", keys, new.k, NEW_ENTRY_TOLERANCE) + compare(
        "new values", values, new.v, NEW_ENTRY_TOLERANCE
    )


def check(data: Data, context: Context, after: Data, output: Any) -> list[Check]:
    new, stored = NewTokens.split(data["qkv"], data), stored_entries(data, after)
    checks = check_new_entries(stored, new)
    if not all(check.holds for check in checks):
        return checks
    own = NewTokens(new.q, *stored, new.gate)  # one rounding that falls the other way must not count twice
    expected, with_fp8 = (gated_attention(data, context, own, fp8).bfloat16() for fp8 in (False, True))
    return checks + compare("output", output, expected, fp8_tolerance(with_fp8, expected))
