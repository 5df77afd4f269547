"""Everything between a layer's QKV projection and its output projection."""

import torch
import torch.nn.functional as F

from muse_kernels.attention.decode.kernel import decode_attention
from muse_kernels.attention.general import general_attention
from muse_kernels.attention.heuristics import attention_tiling, decode_tiling, verify_splits, window_tiling
from muse_kernels.attention.problem import GROUP, HEAD_DIM, AttentionRule, PagedCache, group_size
from muse_kernels.attention.verify.kernel import verify_attention
from muse_kernels.attention.window.kernel import window_attention
from muse_kernels.hopper.compile_time import padded
from muse_kernels.hopper.launch import INTERPRETED


def _with_padded_groups(qkv: torch.Tensor, cache: PagedCache, rule: AttentionRule, group: int) -> torch.Tensor:
    """Each KV head gets query heads of zeros up to a power of two, whose results are dropped."""
    _, _, kv_heads, head_dim = cache.k.shape
    q, kv, gate = qkv.split([kv_heads * head_dim * heads for heads in (group, 2, group)], dim=2)
    q, gate = (F.pad(x.unflatten(2, (kv_heads, -1)), (0, (padded(group) - group) * head_dim)) for x in (q, gate))
    attended = gated_attention(torch.cat([q.flatten(2), kv, gate.flatten(2)], dim=2), cache, rule)
    return attended.unflatten(2, (kv_heads, -1))[..., : group * head_dim].flatten(2).contiguous()


def gated_attention(
    qkv: torch.Tensor, cache: PagedCache, rule: AttentionRule, is_cache_ready: bool = False
) -> torch.Tensor:
    """Returns the gated heads for BF16 `qkv [requests, new tokens, q | k | v | gate]`, and appends to the cache.

    `is_cache_ready` promises that the previous kernel writes nothing but `qkv`, so keys can be fetched while it runs.
    The next kernel may then start before that one has finished, so it must wait before it reads `qkv`.
    """
    requests, q_len, _ = qkv.shape
    _, page, kv_heads, head_dim = cache.k.shape
    group = group_size(qkv, cache)
    if group != padded(group):
        return _with_padded_groups(qkv, cache, rule, group)
    is_tuned = not INTERPRETED and (group, head_dim) == (GROUP.value, HEAD_DIM.value)
    short = window_tiling(qkv, cache, rule) if is_tuned else None
    decode = decode_tiling(qkv, cache, rule) if is_tuned else None
    if short and (short.pieces == 1 or not decode):  # with more keys to a warp, the decode kernel is the quicker
        return window_attention(qkv, cache, rule, short, is_cache_ready)
    if decode:
        return decode_attention(qkv, cache, rule, decode, is_cache_ready)
    if is_tuned and (splits := verify_splits(qkv, cache, rule)) is not None:
        return verify_attention(qkv, cache, rule, splits, is_cache_ready)
    most_keys = rule.window or cache.page_table.shape[1] * page
    return general_attention(qkv, cache, rule, attention_tiling(requests, q_len, kv_heads, most_keys, group, head_dim))
