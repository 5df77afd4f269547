"""Ordinary attention over a paged cache, as most open models have it."""

import math
from typing import Any, Literal

import torch

from muse_kernels.api.attention import HEAD_DIMS, KVCache, require_cache, require_tables
from muse_kernels.api.checks import (
    BF16,
    E4M3,
    FP16,
    FP32,
    VECTOR_BYTES,
    Shape,
    require_count,
    require_hopper,
    require_input,
    require_tensor,
)
from muse_kernels.api.eager import replayed_operator
from muse_kernels.api.streams import launching_on
from muse_kernels.attention.gqa.kernel import gqa_attention
from muse_kernels.attention.gqa.plan import cache_rows_of
from muse_kernels.attention.gqa.problem import GqaInputs, GqaRule, GqaWeights, Ragged
from muse_kernels.attention.problem import PagedCache

ROPE_STYLES = ("halves", "pairs")
MOST_RAGGED_TOKENS = 16  # of a request, unless the caller gives another number
OUTPUT_VECTOR_BYTES = 8


def _require_heads(name: str, tensor: torch.Tensor, alignment: int = 1) -> None:
    """Each head must be contiguous, and start at a multiple of `alignment` bytes."""
    if tensor.stride(-1) != 1:
        raise ValueError(f"{name} must have contiguous heads, but its strides are {list(tensor.stride())}")
    strides = [stride for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1]
    if tensor.data_ptr() % alignment or any(stride * tensor.itemsize % alignment for stride in strides):
        raise ValueError(f"{name} must have each head at a multiple of {alignment} bytes")


def _check_inputs(inputs: GqaInputs, out: torch.Tensor | None, cached: torch.Tensor, is_ragged: bool) -> None:
    q, tokens = inputs.q, ("all new tokens",) if is_ragged else ("requests", "new tokens")
    require_tensor("q", q, (BF16, FP16), (*tokens, "query heads", "head_dim"))
    *sizes, q_heads, head_dim = q.shape
    if head_dim not in HEAD_DIMS:
        raise ValueError(f"q must have heads of one of the sizes {HEAD_DIMS}, not {head_dim}")
    if inputs.k is not None or inputs.v is not None:
        require_tensor("k", inputs.k, q.dtype, (*sizes, "KV heads", head_dim), q.device)
    kv_heads: int | str = "KV heads" if inputs.k is None else inputs.k.shape[-2]
    require_tensor(
        "cache.k", cached, (E4M3, torch.uint8, q.dtype), ("pages", "page size", kv_heads, head_dim), q.device
    )
    if not (q_heads and cached.shape[2]) or q_heads % cached.shape[2]:
        raise ValueError(f"q must have a multiple of the {cached.shape[2]} heads that the keys have, not {q_heads}")
    if inputs.k is not None:
        require_tensor("v", inputs.v, q.dtype, inputs.k.shape, q.device)
    for name, tensor in (("gate", inputs.gate), ("out", out)):
        if tensor is not None:
            require_tensor(name, tensor, q.dtype, q.shape, q.device)
    for name, tensor in (*inputs._asdict().items(), ("out", out)):
        if tensor is not None:
            _require_heads(name, tensor, OUTPUT_VECTOR_BYTES if name == "out" else 1)


def checked_gqa_cache(cache: PagedCache, requests: int, tokens: int) -> PagedCache:
    """Its keys' dtype, shape and device must be known to be right."""
    is_fp8, device = cache.k.itemsize == 1, cache.k.device
    require_tensor("cache.v", cache.v, (E4M3, torch.uint8) if is_fp8 else cache.k.dtype, cache.k.shape, device)
    for name, cached, scale in (("cache.k", cache.k, cache.key_scale), ("cache.v", cache.v, cache.value_scale)):
        _require_heads(name, cached, VECTOR_BYTES)
        rows = cache_rows_of(cached)
        if len(cached) * rows.page + cached.shape[1] * rows.token >= 2**31:
            raise ValueError(f"{name} has too many rows for its strides, which are {list(cached.stride())}")
        if scale is not None:
            require_input(
                f"{name}_scale", scale, FP32, cached.shape[2:3] if scale.numel() > 1 else [1] * scale.dim(), device
            )
    require_tables(cache, requests, tokens, device)
    if cache.page_table.shape[1] > 1 and cache.page_table.stride(1) != 1:
        raise ValueError(f"page_table must have contiguous rows, but its strides are {list(cache.page_table.stride())}")
    return cache._replace(k=cache.k.view(E4M3), v=cache.v.view(E4M3)) if is_fp8 else cache


def _check_weights(weights: GqaWeights, q: torch.Tensor) -> None:
    q_heads, head_dim = q.shape[-2:]
    shapes: dict[str, Shape] = {
        "q_norm": (head_dim,),
        "k_norm": (head_dim,),
        "cos_sin": ("positions", "rotated channels"),
        "sinks": (q_heads,),
    }
    for name, shape in shapes.items():
        if (weight := getattr(weights, name)) is not None:
            require_input(name, weight, (BF16, FP16, FP32), shape, q.device)
    if weights.cos_sin is not None and (rotated := weights.cos_sin.shape[1]) not in range(2, head_dim + 1, 2):
        raise ValueError(f"cos_sin must have an even number of columns from 2 to {head_dim}, not {rotated}")


def _empty_outputs(q: torch.Tensor, out: torch.Tensor | None, *_: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """An operator may not return its argument, so the first is empty where the caller has given `out`."""
    return q.new_empty(q.shape if out is None else 0), q.new_empty(q.shape[:-1], dtype=FP32)


def _gqa(
    q: torch.Tensor,
    out: torch.Tensor | None,
    k: torch.Tensor | None,
    v: torch.Tensor | None,
    gate: torch.Tensor | None,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k_scale: torch.Tensor | None,
    v_scale: torch.Tensor | None,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
    slots: torch.Tensor | None,
    starts: torch.Tensor | None,
    q_norm: torch.Tensor | None,
    k_norm: torch.Tensor | None,
    cos_sin: torch.Tensor | None,
    sinks: torch.Tensor | None,
    most_new: int,
    scale: float | None,
    window: int,
    soft_cap: float,
    norm_epsilon: float,
    rotates_pairs: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    _check_inputs(inputs := GqaInputs(q, k, v, gate), out, k_cache, is_ragged=starts is not None)
    _check_weights(weights := GqaWeights(q_norm, k_norm, cos_sin, sinks), q)
    requests, tokens, ragged, target = len(q), math.prod(q.shape[:-2]), None, out
    if starts is not None:
        require_tensor("lengths", lengths, torch.int32, ("requests",), q.device)
        require_input("starts", starts, torch.int32, ((requests := len(lengths)) + 1,), q.device)
        ragged, target = Ragged(starts, most_new), None if out is None else out[None]
        inputs = GqaInputs._make(None if tensor is None else tensor[None] for tensor in inputs)
    if k is not None:
        require_input("slots", slots, torch.int64, (tokens,), q.device)
    cache = PagedCache(k_cache, v_cache, k_scale, v_scale, page_table, lengths, lengths if slots is None else slots)
    cache = checked_gqa_cache(cache, requests, tokens)
    require_hopper("q", q.device)
    if not (tokens and requests):
        return _empty_outputs(q, out)
    rule = GqaRule(scale or q.shape[-1] ** -0.5, window, soft_cap, norm_epsilon, rotates_pairs)
    with launching_on(q.device):
        attended, lse = gqa_attention(inputs, cache, weights, rule, ragged, target)
    return attended.view(q.shape) if out is None else q.new_empty(0), lse.view(q.shape[:-1])


paged_gqa_op, _call_gqa = replayed_operator("paged_gqa", _gqa, mutates_args=("out", "k_cache", "v_cache"))
paged_gqa_op.register_fake(_empty_outputs)


def paged_gqa(
    q: torch.Tensor,
    k: torch.Tensor | None,
    v: torch.Tensor | None,
    cache: KVCache,
    *,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
    slots: torch.Tensor | None = None,
    starts: torch.Tensor | None = None,
    most_new: int = MOST_RAGGED_TOKENS,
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
    out: torch.Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Stores the new keys and values, and gives causal attention over the cache, or that and its log-sum-exp.

    `q`, `k` and `v` are BF16 or FP16 `[requests, new tokens, heads, head_dim]`. The cache is `[pages, page size,
    KV heads, head_dim]` of that dtype or E4M3. int32 `lengths [requests]` counts the tokens before the new ones, and
    int32 `page_table [requests, most pages]` gives their pages. int64 `slots [all new tokens]` says where each new one
    goes, as `page * page size + offset`. If they are in the cache already, give None for `k` and `v`, and no slots.

    With int32 `starts [requests + 1]`, the inputs are `[all new tokens, heads, head_dim]`, and request i has those
    from `starts[i]` to `starts[i + 1]`, which are at most `most_new`. `out` takes the result in place of a new tensor.
    """
    require_cache(cache)
    require_count("window", window, 0)
    require_count("most_new", most_new)
    if scale is not None and not 0 < scale < math.inf:
        raise ValueError(f"scale must be a positive number, not {scale!r}")
    for name, number in (("soft_cap", soft_cap), ("norm_epsilon", norm_epsilon)):
        if not 0 <= number < math.inf:
            raise ValueError(f"{name} must be a positive number or 0, not {number!r}")
    if rope_style not in ROPE_STYLES:
        raise ValueError(f"rope_style must be one of {ROPE_STYLES}, not {rope_style!r}")
    attended, lse = _call_gqa(
        *(q, out, k, v, gate, *cache, page_table, lengths, slots, starts, q_norm, k_norm, cos_sin, sinks),
        *(most_new, scale, window, float(soft_cap), float(norm_epsilon), rope_style == "pairs"),
    )
    attended = attended if out is None else out
    return (attended, lse) if return_lse else attended
