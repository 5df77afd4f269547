"""Everything between a layer's QKV projection and its output projection."""

import torch
import torch.nn.functional as F

from muse_kernels.attention.decode.kernel import decode_attention
from muse_kernels.attention.general import general_attention
from muse_kernels.attention.gqa.kernel import gqa_attention
from muse_kernels.attention.gqa.problem import GqaInputs, GqaRule, GqaWeights
from muse_kernels.attention.heuristics import attention_tiling, decode_tiling, verify_splitting, window_tiling
from muse_kernels.attention.problem import (
    GROUP,
    HEAD_DIM,
    HEAD_NORM_EPSILON,
    AttentionRule,
    PagedCache,
    group_size,
    rope_frequencies,
)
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


def _gated_gqa(qkv: torch.Tensor, cache: PagedCache, rule: AttentionRule) -> torch.Tensor:
    """Runs the kernel of ordinary attention, which takes any heads, with Muse Spark's norms and gate as options."""
    (_, _, kv_heads, head_dim), group = cache.k.shape, group_size(qkv, cache)
    heads = qkv.unflatten(2, (-1, head_dim)).split([kv_heads * each for each in (group, 1, 1, group)], dim=2)
    frequencies = rope_frequencies(rule.rope_theta, head_dim, qkv.device) if rule.rope_theta else None
    gqa_rule = GqaRule(
        rule.score_scale, rule.window, norm_epsilon=HEAD_NORM_EPSILON.value, rotates_pairs=True, norms_all_heads=True
    )
    return gqa_attention(GqaInputs(*heads), cache, GqaWeights(frequencies=frequencies), gqa_rule)[0].flatten(2)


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
    # With drafts the plain Triton kernel is the quicker of the two general ones, since it rounds its queries to FP8.
    suits_gqa = not INTERPRETED and q_len == 1
    is_tuned = not INTERPRETED and (padded(group), head_dim) == (GROUP.value, HEAD_DIM.value)
    if group != padded(group) and (is_tuned or not suits_gqa):  # only the kernel of ordinary attention takes any group
        return _with_padded_groups(qkv, cache, rule, group)
    short = window_tiling(qkv, cache, rule) if is_tuned else None
    decode = decode_tiling(qkv, cache, rule) if is_tuned else None
    if short and (short.pieces == 1 or not decode):  # with more keys to a warp, the decode kernel is the quicker
        return window_attention(qkv, cache, rule, short, is_cache_ready)
    if decode:
        return decode_attention(qkv, cache, rule, decode, is_cache_ready)
    if is_tuned and (splitting := verify_splitting(qkv, cache, rule)):
        return verify_attention(qkv, cache, rule, splitting, is_cache_ready)
    if suits_gqa:
        return _gated_gqa(qkv, cache, rule)
    most_keys = rule.window or cache.page_table.shape[1] * page
    return general_attention(qkv, cache, rule, attention_tiling(requests, q_len, kv_heads, most_keys, group, head_dim))
