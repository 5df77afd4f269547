"""A block of rows attends to some of its request's steps. Step 0 has the new tokens, and the rest the cached keys."""

import triton
import triton.language as tl

from muse_kernels.attention.gqa.new_tokens import drafts_and_heads, load_queries, store_new_tokens
from muse_kernels.attention.gqa.problem import GqaInputs, GqaRule, GqaShape, GqaWeights, Queries, Softmax
from muse_kernels.attention.problem import NO_SCORE, PagedCache
from muse_kernels.attention.steps import softmax_step
from muse_kernels.hopper.numbers import LOG2_E

STEP_DRAFTS = tl.constexpr(16)  # the fewest that an MMA takes


@triton.jit
def empty_softmax(ROWS: tl.constexpr, HEAD_DIM: tl.constexpr) -> Softmax:
    best, total = tl.full([ROWS], NO_SCORE, tl.float32), tl.zeros([ROWS], tl.float32)
    return Softmax(tl.zeros([ROWS, HEAD_DIM], tl.float32), best, total)


@triton.jit
def _cached_range(length: tl.tensor, rule: GqaRule, shape: GqaShape) -> tuple[tl.tensor, tl.tensor]:
    oldest = tl.maximum(length - rule.window + 1, 0) if rule.window > 0 else tl.zeros_like(length)
    return oldest, tl.maximum(length + (0 if shape.has_new_keys else shape.q_len), 0)


@triton.jit
def count_steps(length: tl.tensor, rule: GqaRule, shape: GqaShape) -> tl.tensor:
    oldest, end = _cached_range(length, rule, shape)
    return 1 + tl.cdiv(end - oldest, shape.keys)


@triton.jit
def _soft_capped(scores: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """`CAP * tanh(scores / CAP)`."""
    return (2 * tl.sigmoid(scores * (2 / CAP)) - 1) * CAP


@triton.jit
def _attend_to_keys(
    state: Softmax, q: tl.tensor, keys: tl.tensor, values: tl.tensor, age: tl.tensor, scale: tl.tensor, rule: GqaRule
) -> Softmax:
    """`age` is how far each key lies before each row's token, and negative for one that does not count."""
    scores, is_visible = tl.dot(q, keys.to(q.dtype).T) * scale, age >= 0
    if rule.soft_cap > 0:
        scores = _soft_capped(scores, rule.soft_cap)
    if rule.window > 0:
        is_visible &= age < rule.window
    scores = tl.where(is_visible, scores, -float("inf"))
    weights, decay, best, total = softmax_step(scores, LOG2_E, state.best, state.total)
    return Softmax(tl.dot(weights.to(q.dtype), values.to(q.dtype), state.attended * decay), best, total)


@triton.jit
def attend_to_steps(
    queries: Queries,
    first_step: tl.tensor,
    end_step: tl.tensor,
    length: tl.tensor,
    inputs: GqaInputs,
    strides: tl.tuple,
    cache: PagedCache,
    most_pages: tl.tensor,
    weights: GqaWeights,
    rule: GqaRule,
    shape: GqaShape,
) -> Softmax:
    # E4M3 widens to FP16 in one instruction, and to BF16 in several.
    DTYPE: tl.constexpr = tl.bfloat16 if cache.k.dtype.element_ty == tl.bfloat16 else tl.float16  # type: ignore[attr-defined]
    q = load_queries(queries, length, inputs, strides, weights, rule, shape).to(DTYPE)
    scale = rule.scale if cache.key_scale is None else tl.load(cache.key_scale) * rule.scale
    own_draft, state = drafts_and_heads(queries, shape)[0][:, None], empty_softmax(shape.rows, shape.head_dim)
    if shape.has_new_keys:
        for first in tl.range(0, tl.where(first_step == 0, shape.q_len, 0), STEP_DRAFTS, num_stages=1):
            draft = first + tl.arange(0, STEP_DRAFTS)
            k, v = store_new_tokens(queries, draft, length, inputs, strides, cache, weights, rule, shape)
            state = _attend_to_keys(state, q, k, v, own_draft - draft, scale, rule)

    oldest, end = _cached_range(length, rule, shape)
    pages = cache.page_table + queries.request.to(tl.int64) * most_pages
    for step in range(tl.maximum(first_step, 1), end_step):
        position = oldest + (step - 1) * shape.keys + tl.arange(0, shape.keys)
        page = tl.load(pages + position // shape.page, position < end, 0).to(tl.int64)
        cache_row = page * shape.page + position % shape.page
        at = (cache_row * shape.kv_heads + queries.kv_head)[:, None] * shape.head_dim + tl.arange(0, shape.head_dim)
        keys = tl.load(cache.k + at, (position < end)[:, None], 0.0)
        values = tl.load(cache.v + at, (position < end)[:, None], 0.0)
        age = tl.where(position < end, length + own_draft - position, -1)
        state = _attend_to_keys(state, q, keys, values, age, scale, rule)
    return state
