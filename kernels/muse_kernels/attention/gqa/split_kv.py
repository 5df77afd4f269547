"""Flash-decoding: each program attends to one split of a request's keys, and a second kernel merges the splits.

Scores are kept as powers of two. The new tokens are in the cache already.
"""

import triton
import triton.language as tl

from muse_kernels.attention.gqa.new_tokens import head_offset
from muse_kernels.attention.gqa.problem import GqaRule, GqaShape
from muse_kernels.attention.problem import NO_SCORE, PagedCache
from muse_kernels.attention.steps import softmax_step
from muse_kernels.hopper.launch import grid_dependency_sync
from muse_kernels.hopper.numbers import LOG2_E

STEP_KEYS = tl.constexpr(64)


@triton.jit
def _soft_capped(scores: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """`CAP * tanh(scores / CAP)`."""
    return (2 * tl.sigmoid(scores * (2 / CAP)) - 1) * CAP


@triton.jit(do_not_specialize=["most_pages"])
def split_kernel(
    queries: tl.tensor,
    cache: PagedCache,
    parts: tl.tensor,
    part_lse: tl.tensor,
    most_pages: tl.tensor,
    rule: GqaRule,
    shape: GqaShape,
) -> None:
    """`parts` are `[tokens, query heads, splits, head_dim]`, each normalised by its own sum."""
    request, split = tl.program_id(0) // shape.splits, tl.program_id(0) % shape.splits
    kv_head, row = tl.program_id(1), tl.program_id(2) * shape.rows + tl.arange(0, shape.rows)
    draft, channel = row // shape.group, tl.arange(0, shape.head_dim)
    is_query = draft < shape.q_len
    query = ((request.to(tl.int64) * shape.q_len + draft) * shape.kv_heads + kv_head) * shape.group + row % shape.group
    grid_dependency_sync()
    q = tl.load(queries + query[:, None] * shape.head_dim + channel, is_query[:, None], 0.0)
    scale = rule.scale if cache.key_scale is None else tl.load(cache.key_scale) * rule.scale

    length = tl.load(cache.lengths + request)
    oldest = tl.maximum(length - rule.window + 1, 0) if rule.window > 0 else 0
    split_keys = tl.cdiv(length + shape.q_len - oldest, shape.splits * STEP_KEYS) * STEP_KEYS
    start = oldest + split * split_keys
    end = tl.minimum(start + split_keys, length + shape.q_len)
    pages = cache.page_table + request.to(tl.int64) * most_pages
    best, total = tl.full([shape.rows], NO_SCORE, tl.float32), tl.zeros([shape.rows], tl.float32)
    attended = tl.zeros([shape.rows, shape.head_dim], tl.float32)
    for first in range(start, end, STEP_KEYS):
        position = first + tl.arange(0, STEP_KEYS)
        page = tl.load(pages + position // shape.page, position < end, 0).to(tl.int64)
        cache_row = page * shape.page + position % shape.page
        at = (cache_row * shape.kv_heads + kv_head)[:, None] * shape.head_dim + channel
        keys = tl.load(cache.k + at, (position < end)[:, None], 0.0)
        values = tl.load(cache.v + at, (position < end)[:, None], 0.0)
        scores = tl.dot(q, keys.to(q.dtype).T) * scale
        if rule.soft_cap > 0:
            scores = _soft_capped(scores, rule.soft_cap)
        age = (length + draft)[:, None] - position
        is_visible = age >= 0
        if rule.window > 0:
            is_visible &= age < rule.window
        weights, decay, best, total = softmax_step(tl.where(is_visible, scores, -float("inf")), LOG2_E, best, total)
        attended = tl.dot(weights.to(q.dtype), values.to(q.dtype), attended * decay)

    total, part = tl.maximum(total, 1e-30), query * shape.splits + split
    tl.store(parts + part[:, None] * shape.head_dim + channel, attended / total[:, None], is_query[:, None])
    tl.store(part_lse + part, best + tl.log2(total), is_query)


@triton.jit
def merge_kernel(
    parts: tl.tensor,
    part_lse: tl.tensor,
    value_scale: tl.tensor,
    sinks: tl.tensor,
    gate: tl.tensor,
    gate_strides: tl.tuple,
    out: tl.tensor,
    lse: tl.tensor,
    shape: GqaShape,
) -> None:
    """One query head of one token."""
    token, head, channel = tl.program_id(0), tl.program_id(1), tl.arange(0, shape.head_dim)
    query = token.to(tl.int64) * shape.kv_heads * shape.group + head
    part = query * shape.splits + tl.arange(0, shape.splits)
    grid_dependency_sync()
    own_lse = tl.load(part_lse + part)
    sink = NO_SCORE if sinks is None else tl.load(sinks + head).to(tl.float32) * LOG2_E  # a key with no value
    best = tl.maximum(tl.max(own_lse), sink)
    weights = tl.exp2(own_lse - best)
    total = tl.sum(weights) + tl.exp2(sink - best)
    attended = tl.sum(tl.load(parts + part[:, None] * shape.head_dim + channel) * weights[:, None], 0) / total
    if value_scale is not None:
        attended *= tl.load(value_scale)
    if gate is not None:
        attended *= tl.sigmoid(tl.load(gate + head_offset(token, head, gate_strides, shape) + channel).to(tl.float32))
    tl.store(out + query * shape.head_dim + channel, attended)
    tl.store(lse + query, (best + tl.log2(total)) / LOG2_E)
