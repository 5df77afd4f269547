"""Gated attention over a paged FP8 cache."""

import functools
import math
from typing import Any, NamedTuple

import torch

from muse_kernels.api.checks import BF16, E4M3, FP32, require_count, require_hopper, require_input, require_tensor
from muse_kernels.api.eager import replayed_operator
from muse_kernels.api.streams import launching_on
from muse_kernels.attention.attention import gated_attention
from muse_kernels.attention.problem import AttentionRule, PagedCache, rope_frequencies

HEAD_DIMS = (32, 64, 128, 256)


class KVCache(NamedTuple):
    """Only `paged_gqa` takes a 16-bit cache, any strides, and no scales or one for each KV head."""

    k: torch.Tensor  # E4M3, or its bytes, [pages, page size, KV heads, head_dim]
    v: torch.Tensor
    k_scale: torch.Tensor | None = None  # FP32 []: a stored value times its scale is the real one
    v_scale: torch.Tensor | None = None


def require_tables(cache: PagedCache, requests: int, tokens: int, device: torch.device) -> None:
    require_tensor("page_table", cache.page_table, torch.int32, (requests, "most pages"), device)
    require_input("lengths", cache.lengths, torch.int32, (requests,), device)
    for name, tensor in (("cache.k", cache.k), ("page_table", cache.page_table)):
        if tokens and not tensor.numel():
            raise ValueError(f"{name} is empty: its shape is {list(tensor.shape)}")


def checked_cache(
    cache: PagedCache, kv_heads: int, head_dim: int, requests: int, tokens: int, device: torch.device
) -> PagedCache:
    require_input("cache.k", cache.k, (E4M3, torch.uint8), ("pages", "page size", kv_heads, head_dim), device, True)
    require_input("cache.v", cache.v, (E4M3, torch.uint8), cache.k.shape, device, True)
    for name, scale in (("cache.k_scale", cache.key_scale), ("cache.v_scale", cache.value_scale)):
        if scale is not None:
            require_input(name, scale, FP32, (), device)
    require_input("page_table", cache.page_table, torch.int32, (requests, "most pages"), device)
    require_input("slots", cache.new_rows, torch.int64, (tokens,), device)
    require_tables(cache, requests, tokens, device)
    return cache._replace(k=cache.k.view(E4M3), v=cache.v.view(E4M3))


# An operator's first call makes RoPE's frequencies, which must not land in the pool of `torch.compile`'s own graphs.
ROPE_TAGS = (torch.Tag.cudagraph_unsafe,)


@functools.cache
def settle_rope(theta: float, head_dim: int, device: torch.device) -> None:
    """All streams and graphs share the frequencies, so these must be complete before any of them can look."""
    if device.type == "cuda":
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("call the attention once before capturing it in a CUDA graph")
        rope_frequencies(theta, head_dim, device)
        torch.cuda.current_stream(device).synchronize()


def _attention(
    qkv: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    k_scale: torch.Tensor,
    v_scale: torch.Tensor,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
    slots: torch.Tensor,
    q_heads: int,
    kv_heads: int,
    head_dim: int,
    window: int,
    rope_theta: float,
    score_scale: float,
) -> torch.Tensor:
    require_input("qkv", qkv, BF16, ("requests", "new tokens", 2 * (q_heads + kv_heads) * head_dim), qkv.device, True)
    require_hopper("qkv", qkv.device)
    (requests, q_len, _), cache = qkv.shape, PagedCache(k, v, k_scale, v_scale, page_table, lengths, slots)
    cache = checked_cache(cache, kv_heads, head_dim, requests, requests * q_len, qkv.device)
    if not qkv.numel():
        return qkv.new_empty(requests, q_len, q_heads * head_dim)
    with launching_on(qkv.device):
        settle_rope(rope_theta, head_dim, qkv.device)
        return gated_attention(qkv, cache, AttentionRule(window, rope_theta, score_scale))


paged_attention_op, _call_attention = replayed_operator(
    "paged_attention", _attention, mutates_args=("k", "v"), tags=ROPE_TAGS
)


@paged_attention_op.register_fake
def _empty_output(qkv: torch.Tensor, *rest: Any) -> torch.Tensor:
    q_heads, _, head_dim = rest[7:10]
    return qkv.new_empty(*qkv.shape[:2], q_heads * head_dim)


def require_cache(cache: KVCache) -> None:
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a KVCache, not a {type(cache).__name__}")


def cache_arguments(cache: KVCache, *tables: torch.Tensor) -> tuple[torch.Tensor, ...]:
    require_cache(cache)
    if cache.k_scale is None or cache.v_scale is None:
        raise TypeError(f"cache.{'k' if cache.k_scale is None else 'v'}_scale must be a tensor, not None")
    return cache.k, cache.v, cache.k_scale, cache.v_scale, *tables


class PagedAttention(torch.nn.Module):
    """QK-norm, RoPE on adjacent pairs, the cache store, causal attention, a norm of each head and a sigmoid gate.

    A token sees its last `window` positions, itself included, or all for 0. A `rope_theta` of 0 applies no RoPE.
    `score_scale` multiplies the product of a normalised query and a key, and is `head_dim ** -0.5` unless given.
    """

    op = paged_attention_op

    def __init__(
        self,
        *,
        q_heads: int,
        kv_heads: int,
        head_dim: int = 64,
        window: int = 0,
        rope_theta: float = 0.0,
        score_scale: float | None = None,
    ) -> None:
        super().__init__()
        for name, count, least in (("q_heads", q_heads, 1), ("kv_heads", kv_heads, 1), ("window", window, 0)):
            require_count(name, count, least)
        if q_heads % kv_heads:
            raise ValueError(f"q_heads must be a multiple of kv_heads, and {q_heads} is none of {kv_heads}")
        if type(head_dim) is not int or head_dim not in HEAD_DIMS:
            raise ValueError(f"head_dim must be one of {HEAD_DIMS}, not {head_dim!r}")
        score_scale = head_dim**-0.5 if score_scale is None else score_scale
        if not 0 <= rope_theta < math.inf:
            raise ValueError(f"rope_theta must be a positive number or 0, not {rope_theta!r}")
        if not 0 < score_scale < math.inf:
            raise ValueError(f"score_scale must be a positive number, not {score_scale!r}")
        self._settings = q_heads, kv_heads, head_dim, window, float(rope_theta), float(score_scale)

    def arguments(
        self, qkv: torch.Tensor, cache: KVCache, *, page_table: torch.Tensor, lengths: torch.Tensor, slots: torch.Tensor
    ) -> tuple[Any, ...]:
        """Of `op`, as `torch.library.opcheck` wants them."""
        return qkv, *cache_arguments(cache, page_table, lengths, slots), *self._settings

    def forward(
        self, qkv: torch.Tensor, cache: KVCache, *, page_table: torch.Tensor, lengths: torch.Tensor, slots: torch.Tensor
    ) -> torch.Tensor:
        """BF16 `qkv [requests, new tokens, q | k | v | gate]` -> `[requests, new tokens, q_heads * head_dim]`.

        int32 `lengths [requests]` counts the tokens that are cached already, and int32 `page_table [requests, most
        pages]` gives their pages. The new keys and values go to the cache rows in int64 `slots [all new tokens]`.
        A negative length counts as 0 and a slot of -1 stores nothing, so a padded request may have both.
        """
        return _call_attention(*self.arguments(qkv, cache, page_table=page_table, lengths=lengths, slots=slots))
