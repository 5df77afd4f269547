"""Ordinary attention over a paged cache, as most open models have it."""

import math
from typing import Any, Literal

import torch

from muse_kernels.api.attention import HEAD_DIMS, KVCache, checked_cache, require_cache
from muse_kernels.api.checks import (
    BF16,
    FP16,
    FP32,
    Shape,
    require_count,
    require_hopper,
    require_input,
    require_tensor,
)
from muse_kernels.api.eager import replayed
from muse_kernels.api.streams import OPERATOR_TAGS, launching_on
from muse_kernels.attention.gqa.kernel import gqa_attention
from muse_kernels.attention.gqa.problem import GqaInputs, GqaRule, GqaWeights
from muse_kernels.attention.problem import PagedCache

ROPE_STYLES = ("halves", "pairs")


def _check_inputs(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, gate: torch.Tensor | None) -> None:
    require_tensor("q", q, BF16, ("requests", "new tokens", "query heads", "head_dim"))
    requests, q_len, q_heads, head_dim = q.shape
    if head_dim not in HEAD_DIMS:
        raise ValueError(f"q must have heads of one of the sizes {HEAD_DIMS}, not {head_dim}")
    require_tensor("k", k, BF16, (requests, q_len, "KV heads", head_dim), q.device)
    require_tensor("v", v, BF16, k.shape, q.device)
    if not (q_heads and k.shape[2]) or q_heads % k.shape[2]:
        raise ValueError(f"q must have a multiple of the {k.shape[2]} heads that k has, not {q_heads}")
    if gate is not None:
        require_tensor("gate", gate, BF16, q.shape, q.device)
    for name, own in (("q", q), ("k", k), ("v", v), ("gate", gate)):
        if own is not None and own.stride(3) != 1:
            raise ValueError(f"{name} must have contiguous heads, but its strides are {list(own.stride())}")


def _check_weights(weights: GqaWeights, q: torch.Tensor) -> None:
    q_heads, head_dim = q.shape[2:]
    shapes: list[Shape] = [(head_dim,), (head_dim,), ("positions", "rotated channels"), (q_heads,)]
    for (name, own), shape in zip(weights._asdict().items(), shapes, strict=True):
        if own is not None:
            require_input(name, own, (BF16, FP16, FP32), shape, q.device)
    if weights.cos_sin is not None and (rotated := weights.cos_sin.shape[1]) not in range(2, head_dim + 1, 2):
        raise ValueError(f"cos_sin must have an even number of columns from 2 to {head_dim}, not {rotated}")


def _gqa(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    gate: torch.Tensor | None,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k_scale: torch.Tensor | None,
    v_scale: torch.Tensor | None,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
    slots: torch.Tensor,
    q_norm: torch.Tensor | None,
    k_norm: torch.Tensor | None,
    cos_sin: torch.Tensor | None,
    sinks: torch.Tensor | None,
    scale: float | None,
    window: int,
    soft_cap: float,
    norm_epsilon: float,
    rotates_pairs: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    _check_inputs(q, k, v, gate)
    _check_weights(weights := GqaWeights(q_norm, k_norm, cos_sin, sinks), q)
    requests, q_len, kv_heads, head_dim = k.shape
    cache = PagedCache(k_cache, v_cache, k_scale, v_scale, page_table, lengths, slots)
    cache = checked_cache(cache, kv_heads, head_dim, requests, requests * q_len, q.device, takes_bf16=True)
    require_hopper("q", q.device)
    if not q.numel():
        return _empty_outputs(q)
    rule = GqaRule(scale or head_dim**-0.5, window, soft_cap, norm_epsilon, rotates_pairs)
    with launching_on(q.device):
        return gqa_attention(GqaInputs(q, k, v, gate), cache, weights, rule)


paged_gqa_op = torch.library.custom_op(
    "muse_kernels::paged_gqa", _gqa, mutates_args=("k_cache", "v_cache"), tags=OPERATOR_TAGS
)
_call_gqa = replayed(_gqa, paged_gqa_op)


def _empty_outputs(q: torch.Tensor, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=FP32)


paged_gqa_op.register_fake(_empty_outputs)


def paged_gqa(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cache: KVCache,
    *,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
    slots: torch.Tensor,
    scale: float | None = None,
    window: int = 0,
    soft_cap: float = 0.0,
    sinks: torch.Tensor | None = None,
    cos_sin: torch.Tensor | None = None,
    rope_style: Literal["halves", "pairs"] = "halves",
    q_norm: torch.Tensor | None = None,
    k_norm: torch.Tensor | None = None,
    norm_epsilon: float = 1e-6,
    gate: torch.Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Stores the new keys and values, and gives causal attention over the cache, or that and its log-sum-exp.

    `q`, `k` and `v` are BF16 `[requests, new tokens, heads, head_dim]`. The tables are those of `PagedAttention`.
    """
    require_cache(cache)
    require_count("window", window, 0)
    if scale is not None and not 0 < scale < math.inf:
        raise ValueError(f"scale must be a positive number, not {scale!r}")
    for name, number in (("soft_cap", soft_cap), ("norm_epsilon", norm_epsilon)):
        if not 0 <= number < math.inf:
            raise ValueError(f"{name} must be a positive number or 0, not {number!r}")
    if rope_style not in ROPE_STYLES:
        raise ValueError(f"rope_style must be one of {ROPE_STYLES}, not {rope_style!r}")
    out, lse = _call_gqa(
        *(q, k, v, gate, *cache, page_table, lengths, slots, q_norm, k_norm, cos_sin, sinks),
        *(scale, window, float(soft_cap), float(norm_epsilon), rope_style == "pairs"),
    )
    return (out, lse) if return_lse else out
