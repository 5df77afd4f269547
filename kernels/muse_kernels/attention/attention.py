"""Everything between a layer's QKV projection and its output projection."""

import torch

from muse_kernels.attention.general import general_attention
from muse_kernels.attention.paged.kernel import paged_attention, paged_tiling
from muse_kernels.attention.problem import AttentionRule, PagedCache
from muse_kernels.attention.tilings import attention_tiling
from muse_kernels.attention.window.kernel import window_attention, window_tiling
from muse_kernels.hopper.launch import INTERPRETED


def gated_attention(
    qkv: torch.Tensor, cache: PagedCache, rule: AttentionRule, is_cache_ready: bool = False
) -> torch.Tensor:
    """BF16 `qkv [requests, new tokens, q | k | v | gate]` -> the gated heads. Appends to the cache in place.

    `is_cache_ready` promises that the previous kernel writes nothing but `qkv`, so keys can be fetched while it runs.
    """
    if not INTERPRETED and (short := window_tiling(qkv, cache, rule)):
        return window_attention(qkv, cache, rule, short, is_cache_ready)
    if not INTERPRETED and (tuned := paged_tiling(qkv, cache, rule)):
        return paged_attention(qkv, cache, rule, tuned, is_cache_ready)
    requests, q_len, _ = qkv.shape
    _, page, kv_heads, _ = cache.k.shape
    most_keys = rule.window or cache.page_table.shape[1] * page
    return general_attention(qkv, cache, rule, attention_tiling(requests, q_len, kv_heads, most_keys))
