"""Ordinary attention in one launch.

Where requests are short or very many, a program takes a whole one. Otherwise the first programs take equal shares of
all the keys, whatever the lengths, and the last ones merge their parts.
"""

import triton
import triton.language as tl

from muse_kernels.attention.gqa.attend import attend_to_steps, count_steps
from muse_kernels.attention.gqa.new_tokens import drafts_and_heads, head_offset, is_query
from muse_kernels.attention.gqa.parts import Mailbox, merge_parts, of_request, post_part, step_ranges
from muse_kernels.attention.gqa.problem import (
    GqaInputs,
    GqaRule,
    GqaShape,
    GqaSharing,
    GqaWeights,
    Queries,
    Softmax,
    row_blocks,
)
from muse_kernels.attention.problem import NO_SCORE, PagedCache
from muse_kernels.hopper.launch import grid_dependency_sync
from muse_kernels.hopper.numbers import LOG2_E


@triton.jit
def _place_of(program: tl.tensor, ROWS: tl.constexpr, shape: GqaShape) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A request or a share, a KV head and some rows. Neighbours read the same rows of the cache."""
    BLOCKS: tl.constexpr = row_blocks(shape.q_len, shape.group, ROWS)
    row = program % BLOCKS * ROWS + tl.arange(0, ROWS)
    return program // (BLOCKS * shape.kv_heads), program // BLOCKS % shape.kv_heads, row


@triton.jit
def _store_rows(
    state: Softmax,
    queries: Queries,
    value_scale: tl.tensor,
    sinks: tl.tensor,
    gate: tl.tensor,
    gate_strides: tl.tuple,
    out: tl.tensor,
    lse: tl.tensor,
    shape: GqaShape,
) -> None:
    draft, head = drafts_and_heads(queries, shape)
    channel = tl.arange(0, shape.head_dim)
    sink = NO_SCORE if sinks is None else tl.load(sinks + head).to(tl.float32) * LOG2_E  # a key with no value
    best = tl.maximum(state.best, sink)
    weight = tl.exp2(state.best - best)
    total = state.total * weight + tl.exp2(sink - best)
    attended = state.attended * (weight / total)[:, None]
    if value_scale is not None:
        attended *= tl.load(value_scale)
    if gate is not None:
        gates = gate + head_offset(queries.request, draft, head, gate_strides)
        attended *= tl.sigmoid(tl.load(gates[:, None] + channel).to(tl.float32))
    query = (queries.request.to(tl.int64) * shape.q_len + draft) * (shape.kv_heads * shape.group) + head
    tl.store(out + query[:, None] * shape.head_dim + channel, attended, is_query(queries, shape)[:, None])
    tl.store(lse + query, (best + tl.log2(total)) / LOG2_E, is_query(queries, shape))


@triton.jit(do_not_specialize=["most_pages"])
def whole_requests_kernel(
    inputs: GqaInputs,
    strides: tl.tuple,
    cache: PagedCache,
    most_pages: tl.tensor,
    weights: GqaWeights,
    out: tl.tensor,
    lse: tl.tensor,
    rule: GqaRule,
    shape: GqaShape,
) -> None:
    request, kv_head, row = _place_of(tl.program_id(0), shape.rows, shape)
    grid_dependency_sync()
    queries, length = Queries(request, kv_head, row), tl.load(cache.lengths + request)
    steps = count_steps(length, rule, shape)
    state = attend_to_steps(queries, 0, steps, length, inputs, strides, cache, most_pages, weights, rule, shape)
    _store_rows(state, queries, cache.value_scale, weights.sinks, inputs.gate, strides[3], out, lse, shape)


@triton.jit(do_not_specialize=["most_pages", "requests"])
def shared_requests_kernel(
    inputs: GqaInputs,
    strides: tl.tuple,
    cache: PagedCache,
    most_pages: tl.tensor,
    weights: GqaWeights,
    out: tl.tensor,
    lse: tl.tensor,
    rule: GqaRule,
    shape: GqaShape,
    requests: tl.tensor,
    mailbox: Mailbox,
    sharing: GqaSharing,
) -> None:
    ATTENDING: tl.constexpr = sharing.programs * shape.kv_heads * row_blocks(shape.q_len, shape.group, shape.rows)
    grid_dependency_sync()
    ranges = step_ranges(cache.lengths, requests, rule, shape, sharing)
    if tl.program_id(0) < ATTENDING:
        program, kv_head, row = _place_of(tl.program_id(0), shape.rows, shape)
        first, end = program * ranges.share, (program + 1) * ranges.share
        first_request = tl.sum((ranges.ends <= first).to(tl.int32))
        start = of_request(ranges.starts, first_request)
        for request in range(first_request, tl.minimum(tl.sum((ranges.starts < end).to(tl.int32)), requests)):
            queries, length = Queries(tl.cast(request, tl.int32), kv_head, row), tl.load(cache.lengths + request)
            steps = count_steps(length, rule, shape)
            own_first, own_end = tl.maximum(first - start, 0), tl.minimum(end - start, steps)
            state = attend_to_steps(
                queries, own_first, own_end, length, inputs, strides, cache, most_pages, weights, rule, shape
            )
            post_part(state, program, queries, mailbox, shape)
            start += steps
    else:
        merged = Queries(*_place_of(tl.program_id(0) - ATTENDING, sharing.merged_rows, shape))
        result = merge_parts(merged, ranges, mailbox, shape, sharing)
        _store_rows(result, merged, cache.value_scale, weights.sinks, inputs.gate, strides[3], out, lse, shape)
