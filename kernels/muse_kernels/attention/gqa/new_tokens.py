"""The norms and RoPE of the new tokens, and the store of their keys and values."""

import triton
import triton.language as tl

from muse_kernels.attention.gqa.problem import GqaInputs, GqaRule, GqaShape, GqaWeights, Queries
from muse_kernels.attention.problem import PagedCache
from muse_kernels.attention.steps import rounded_to_e4m3


@triton.jit
def head_offset(request: tl.tensor, draft: tl.tensor, head: tl.tensor, strides: tl.tuple) -> tl.tensor:
    return request.to(tl.int64) * strides[0] + draft.to(tl.int64) * strides[1] + head.to(tl.int64) * strides[2]


@triton.jit
def is_query(queries: Queries, shape: GqaShape) -> tl.tensor:
    return queries.row < shape.q_len * shape.group


@triton.jit
def drafts_and_heads(queries: Queries, shape: GqaShape) -> tuple[tl.tensor, tl.tensor]:
    row = tl.minimum(queries.row, shape.q_len * shape.group - 1)
    return row // shape.group, queries.kv_head * shape.group + row % shape.group


@triton.jit
def _normed(heads: tl.tensor, channel: tl.tensor, norm: tl.tensor, rule: GqaRule, shape: GqaShape) -> tl.tensor:
    """`channel` is any order of a head's."""
    x = tl.load(heads[:, None] + channel).to(tl.float32)
    if norm is not None:
        x *= tl.rsqrt(tl.sum(x * x, 1) / shape.head_dim + rule.norm_epsilon)[:, None]
        x *= tl.load(norm + channel).to(tl.float32)
    return x


@triton.jit
def _normed_and_rotated(
    heads: tl.tensor, norm: tl.tensor, cos_sin: tl.tensor, position: tl.tensor, rule: GqaRule, shape: GqaShape
) -> tl.tensor:
    channel = tl.arange(0, shape.head_dim)
    x = _normed(heads, channel, norm, rule, shape)
    if cos_sin is not None:
        HALF: tl.constexpr = shape.rotated // 2
        if rule.rotates_pairs:
            angle, partner = channel // 2, channel ^ 1
        else:
            angle, partner = channel % HALF, (channel + HALF) % shape.rotated
        is_rotated, row = channel < shape.rotated, cos_sin + position.to(tl.int64)[:, None] * shape.rotated
        cosine = tl.load(row + angle, is_rotated[None, :], 1.0).to(tl.float32)
        sine = tl.load(row + HALF + angle, is_rotated[None, :], 0.0).to(tl.float32)
        other = _normed(heads, tl.where(is_rotated, partner, channel), norm, rule, shape)
        x = x * cosine + other * tl.where(channel < partner, -sine, sine)
    return x


@triton.jit
def load_queries(
    queries: Queries,
    length: tl.tensor,
    inputs: GqaInputs,
    strides: tl.tuple,
    weights: GqaWeights,
    rule: GqaRule,
    shape: GqaShape,
) -> tl.tensor:
    draft, head = drafts_and_heads(queries, shape)
    heads = inputs.q + head_offset(queries.request, draft, head, strides[0])
    return _normed_and_rotated(heads, weights.q_norm, weights.cos_sin, length + draft, rule, shape)


@triton.jit
def _store_cached(at: tl.tensor, x: tl.tensor, scale: tl.tensor, is_stored: tl.tensor) -> tl.tensor:
    """Gives what the cache will hold, in FP32."""
    if scale is not None:
        x /= tl.load(scale)
    x = rounded_to_e4m3(x) if at.dtype.element_ty == tl.float8e4nv else x.to(tl.bfloat16).to(tl.float32)
    tl.store(at, x.to(at.dtype.element_ty), is_stored[:, None])
    return x


@triton.jit
def store_new_tokens(
    queries: Queries,
    draft: tl.tensor,
    length: tl.tensor,
    inputs: GqaInputs,
    strides: tl.tuple,
    cache: PagedCache,
    weights: GqaWeights,
    rule: GqaRule,
    shape: GqaShape,
) -> tuple[tl.tensor, tl.tensor]:
    """Gives these drafts' keys and values as they are cached. Only the first block of rows stores them."""
    channel, is_stored = tl.arange(0, shape.head_dim), (draft < shape.q_len) & (tl.min(queries.row) == 0)
    draft = tl.minimum(draft, shape.q_len - 1)
    slot = tl.load(cache.new_rows + queries.request * shape.q_len + draft)
    k = inputs.k + head_offset(queries.request, draft, queries.kv_head, strides[1])
    k = _normed_and_rotated(k, weights.k_norm, weights.cos_sin, length + draft, rule, shape)
    v = inputs.v + head_offset(queries.request, draft, queries.kv_head, strides[2])
    v = tl.load(v[:, None] + channel).to(tl.float32)
    at = (slot * shape.kv_heads + queries.kv_head)[:, None] * shape.head_dim + channel
    is_stored &= slot >= 0
    return (
        _store_cached(cache.k + at, k, cache.key_scale, is_stored),
        _store_cached(cache.v + at, v, cache.value_scale, is_stored),
    )
