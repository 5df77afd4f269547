"""Equal shares of all requests' steps, and the mailbox through which a request's parts meet.

The requests' steps are laid end to end, and each program takes the next `share` of them. It posts a part for every
request that it touches. Its number plus the request's is then a slot that no other part has.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from muse_kernels.attention.gqa.attend import count_steps, empty_softmax
from muse_kernels.attention.gqa.new_tokens import is_query
from muse_kernels.attention.gqa.problem import GqaRule, GqaShape, GqaSharing, Queries, Softmax
from muse_kernels.attention.steps import softmax_step
from muse_kernels.hopper.mailbox import collect, post

LEAST_SHARE = tl.constexpr(3)  # steps; fewer would only make more parts to merge


class Mailbox(NamedTuple):
    """Of FP32 words, `[slots, KV heads, a request's rows]`. Each part is normalised by its own sum."""

    attended: tl.tensor  # with one more axis, for the channels
    lse: tl.tensor


class StepRanges(NamedTuple):
    """Of each request. Those past the last are empty."""

    starts: tl.tensor
    ends: tl.tensor
    share: tl.tensor


@triton.jit
def step_ranges(
    lengths: tl.tensor, requests: tl.tensor, rule: GqaRule, shape: GqaShape, sharing: GqaSharing
) -> StepRanges:
    request = tl.arange(0, sharing.requests)
    steps = tl.where(request < requests, count_steps(tl.load(lengths + request, request < requests, 0), rule, shape), 0)
    ends = tl.cumsum(steps)
    return StepRanges(ends - steps, ends, tl.maximum(tl.cdiv(tl.sum(steps), sharing.programs), LEAST_SHARE))


@triton.jit
def of_request(values: tl.tensor, request: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == request, values, 0))


@triton.jit
def _entries(program: tl.tensor, row: tl.tensor, queries: Queries, shape: GqaShape) -> tl.tensor:
    return ((program + queries.request) * shape.kv_heads + queries.kv_head) * (shape.q_len * shape.group) + row


@triton.jit
def post_part(state: Softmax, program: tl.tensor, queries: Queries, mailbox: Mailbox, shape: GqaShape) -> None:
    entry, total = _entries(program, queries.row, queries, shape), tl.maximum(state.total, 1e-30)
    places = mailbox.attended + entry[:, None] * shape.head_dim + tl.arange(0, shape.head_dim)
    post(places, (state.attended / total[:, None]).to(tl.int32, bitcast=True), is_query(queries, shape)[:, None])
    post(mailbox.lse + entry, (state.best + tl.log2(total)).to(tl.int32, bitcast=True), is_query(queries, shape))


@triton.jit
def merge_parts(
    queries: Queries, ranges: StepRanges, mailbox: Mailbox, shape: GqaShape, sharing: GqaSharing
) -> Softmax:
    first_program = of_request(ranges.starts, queries.request) // ranges.share
    end_program = tl.cdiv(of_request(ranges.ends, queries.request), ranges.share)
    state = empty_softmax(sharing.merged_rows, shape.head_dim)
    for first in range(first_program, end_program, sharing.merged_parts):
        program = first + tl.arange(0, sharing.merged_parts)[None, :]
        entry = _entries(program, queries.row[:, None], queries, shape)
        is_part = is_query(queries, shape)[:, None] & (program < end_program)
        lse = tl.where(is_part, collect(mailbox.lse + entry, is_part).to(tl.float32, bitcast=True), -float("inf"))
        places = mailbox.attended + entry[:, :, None] * shape.head_dim + tl.arange(0, shape.head_dim)
        parts = collect(places, is_part[:, :, None]).to(tl.float32, bitcast=True)
        weights, decay, best, total = softmax_step(lse, 1.0, state.best, state.total)
        state = Softmax(state.attended * decay + tl.sum(parts * weights[:, :, None], 1), best, total)
    return state
