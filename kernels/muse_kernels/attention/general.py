"""Split-KV attention in one launch, for any shape, in plain Triton.

The first programs each attend to one split of a request's cached keys and post a partial result.
The last ones each own a few heads of one new token: while they wait, they store its key and
value and attend to the new tokens, and then they merge the parts, normalise and gate.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from muse_kernels.attention.problem import (
    HEAD_NORM_EPSILON,
    NO_SCORE,
    AttentionRule,
    PagedCache,
    cached_tokens,
    group_size,
    rope_frequencies,
)
from muse_kernels.attention.rope import sine_and_cosine
from muse_kernels.attention.steps import rounded_to_e4m3, softmax_step
from muse_kernels.hopper.compile_time import compile_time, padded
from muse_kernels.hopper.launch import grid_dependency_sync, launch_kernel
from muse_kernels.hopper.mailbox import collect, post
from muse_kernels.hopper.scratch import zeroed_scratch

MOST_SUMS = 8192  # A program keeps this many in registers, unless one token has more.


class AttentionTiling(NamedTuple):
    splits: int  # how many parts each request's keys are cut into
    keys: int  # in one step
    stages: int
    warps: int = 4
    kv_heads: int = 1  # for one program; two read whole 128-byte rows, with each query zero in the other's half
    fp8_queries: bool = False  # as the baseline rounds them; the keys then need no conversion
    merged_heads: int = 8


class Geometry(NamedTuple):
    """The compile-time part of an attention step."""

    q_len: tl.constexpr
    kv_heads: tl.constexpr
    group: tl.constexpr  # This and `head_dim` are powers of two.
    head_dim: tl.constexpr
    page: tl.constexpr
    window: tl.constexpr
    has_rope: tl.constexpr
    token_block: tl.constexpr  # new tokens that one program takes at a time


@triton.jit
def _head_offset(token: tl.tensor, head: tl.tensor, shape: Geometry) -> tl.tensor:
    """Returns a head's offset in `qkv`, whose heads are the queries, then the keys, the values and the gates."""
    return (token.to(tl.int64) * (2 * shape.group + 2) * shape.kv_heads + head) * shape.head_dim


@triton.jit
def _normalised_heads(
    heads: tl.tensor, mask: tl.tensor, positions: tl.tensor, frequencies: tl.tensor, shape: Geometry
) -> tl.tensor:
    """Loads the head that starts at each pointer in `heads`, and applies the RMS norm and then RoPE."""
    x = tl.load(heads[:, None] + tl.arange(0, shape.head_dim), mask[:, None], 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / shape.head_dim + HEAD_NORM_EPSILON)[:, None]
    if shape.has_rope:
        angles = positions.to(tl.float32)[:, None] * tl.load(frequencies + tl.arange(0, shape.head_dim // 2))
        sine, cosine = sine_and_cosine(angles)
        even, odd = x.reshape(x.shape[0], shape.head_dim // 2, 2).split()
        x = tl.join(even * cosine - odd * sine, even * sine + odd * cosine).reshape(x.shape)
    return x


@triton.jit
def _attend_to_run(
    program: tl.tensor,
    qkv: tl.tensor,
    cache: PagedCache,
    frequencies: tl.tensor,
    parts: tl.tensor,
    lse: tl.tensor,
    most_pages: tl.tensor,
    score_scale: tl.tensor,
    shape: Geometry,
    tiling: AttentionTiling,
) -> None:
    HEADS: tl.constexpr = tiling.kv_heads * shape.group
    PART_WORDS: tl.constexpr = shape.head_dim // 2
    ROWS: tl.constexpr = shape.token_block * HEADS
    WIDTH: tl.constexpr = tiling.kv_heads * shape.head_dim
    TOKEN_BLOCKS: tl.constexpr = triton.cdiv(shape.q_len, shape.token_block)
    HEAD_BLOCKS: tl.constexpr = shape.kv_heads // tiling.kv_heads
    head_block, program = program % HEAD_BLOCKS, program // HEAD_BLOCKS
    token_block, program = program % TOKEN_BLOCKS, program // TOKEN_BLOCKS
    split, request = program % tiling.splits, program // tiling.splits

    length = cached_tokens(tl.load(cache.lengths + request))
    scale = score_scale * tl.load(cache.key_scale)
    row = tl.arange(0, ROWS)
    draft = token_block * shape.token_block + row // HEADS
    head = head_block * HEADS + row % HEADS
    token = request * shape.q_len + draft
    is_token = draft < shape.q_len
    q = _normalised_heads(qkv + _head_offset(token, head, shape), is_token, length + draft, frequencies, shape)
    is_head_half = (row % HEADS // shape.group)[:, None, None] == tl.arange(0, tiling.kv_heads)[None, :, None]
    q = tl.where(is_head_half, q[:, None, :], 0.0).reshape(ROWS, WIDTH)
    q = q.to(tl.float8e4nv if tiling.fp8_queries else tl.float16)

    oldest = tl.maximum(length - shape.window + 1, 0) if shape.window else 0
    split_keys = tl.cdiv(length - oldest, tiling.splits * tiling.keys) * tiling.keys
    start = oldest + split * split_keys
    end = tl.minimum(start + split_keys, length)
    pages = cache.page_table + request.to(tl.int64) * most_pages
    best = tl.full([ROWS], NO_SCORE, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    attended = tl.zeros([ROWS, WIDTH], tl.float32)
    for first in range(start, end, tiling.keys):
        position = first + tl.arange(0, tiling.keys)
        cache_row = tl.load(pages + position // shape.page, position < end, 0) * shape.page + position % shape.page
        at = (cache_row.to(tl.int64) * HEAD_BLOCKS + head_block)[:, None] * WIDTH + tl.arange(0, WIDTH)
        keys = tl.load(cache.k + at, (position < end)[:, None], 0.0)
        values = tl.load(cache.v + at, (position < end)[:, None], 0.0)
        scores = tl.dot(q, keys.to(q.dtype).T)
        if shape.window:
            is_visible = (position < end) & (position > (length + draft - shape.window)[:, None])
            scores = tl.where(is_visible, scores, -float("inf"))
        elif first + tiling.keys > end:
            scores = tl.where(position < end, scores, -float("inf"))
        weights, decay, best, total = softmax_step(scores, scale, best, total)
        attended = tl.dot(weights.to(tl.float16), values.to(tl.float16), attended * decay)

    low, high = (attended * (1 / tl.maximum(total, 1e-30))[:, None]).reshape(ROWS, WIDTH // 2, 2).split()
    low = low.to(tl.float16).to(tl.uint16, bitcast=True)
    high = high.to(tl.float16).to(tl.uint16, bitcast=True)
    slot = (token * shape.kv_heads * shape.group + head) * tiling.splits + split
    word = tl.arange(0, WIDTH // 2)
    is_result = is_token[:, None] & ((row % HEADS // shape.group)[:, None] == word // PART_WORDS)
    post(parts + slot[:, None] * PART_WORDS + word % PART_WORDS, low.to(tl.int32) | high.to(tl.int32) << 16, is_result)
    post(lse + slot, (best + tl.log2(tl.maximum(total, 1e-30))).to(tl.int32, bitcast=True), is_token)


@triton.jit
def _attend_to_new_tokens(
    token: tl.tensor,
    first_head: tl.tensor,
    qkv: tl.tensor,
    cache: PagedCache,
    frequencies: tl.tensor,
    score_scale: tl.tensor,
    shape: Geometry,
    HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the unnormalised result, its maximum and its sum. Also stores this token's key and value."""
    query_draft, kv_head = token % shape.q_len, first_head // shape.group
    length = cached_tokens(tl.load(cache.lengths + token // shape.q_len))
    cache_row = tl.load(cache.new_rows + token)
    key_scale = tl.load(cache.key_scale)
    value_scale = tl.load(cache.value_scale)
    head = first_head + tl.arange(0, HEADS)
    positions = tl.zeros([HEADS], tl.int32) + length + query_draft
    q = _normalised_heads(qkv + _head_offset(token, head, shape), head >= 0, positions, frequencies, shape)

    best = tl.full([HEADS], NO_SCORE, tl.float32)
    total = tl.zeros([HEADS], tl.float32)
    attended = tl.zeros([HEADS, shape.head_dim], tl.float32)
    for first in range(0, shape.q_len, shape.token_block):
        draft = first + tl.arange(0, shape.token_block)
        is_visible = draft <= query_draft
        if shape.window:
            is_visible &= draft > query_draft - shape.window
        key_heads = qkv + _head_offset(token - query_draft + draft, shape.kv_heads * shape.group + kv_head, shape)
        keys = _normalised_heads(key_heads, is_visible, length + draft, frequencies, shape)
        values = tl.load(
            key_heads[:, None] + shape.kv_heads * shape.head_dim + tl.arange(0, shape.head_dim),
            is_visible[:, None],
            0.0,
        )
        keys = rounded_to_e4m3(keys / key_scale)
        values = rounded_to_e4m3(values.to(tl.float32) / value_scale)

        at = (cache_row * shape.kv_heads + kv_head + 0 * draft)[:, None] * shape.head_dim + tl.arange(0, shape.head_dim)
        is_stored = ((draft == query_draft) & (first_head % shape.group == 0) & (cache_row >= 0))[:, None]
        tl.store(cache.k + at, keys.to(tl.float8e4nv), is_stored)
        tl.store(cache.v + at, values.to(tl.float8e4nv), is_stored)

        scores = tl.where(is_visible, tl.sum(q[:, None, :] * keys, 2), -float("inf"))
        weights, decay, best, total = softmax_step(scores, score_scale * key_scale, best, total)
        attended = attended * decay + tl.sum(weights[:, :, None] * values, 1)
    return attended, best, total


@triton.jit
def _finish_heads(
    program: tl.tensor,
    qkv: tl.tensor,
    cache: PagedCache,
    frequencies: tl.tensor,
    parts: tl.tensor,
    lse: tl.tensor,
    out: tl.tensor,
    score_scale: tl.tensor,
    shape: Geometry,
    tiling: AttentionTiling,
) -> None:
    HEADS: tl.constexpr = tiling.merged_heads
    PART_WORDS: tl.constexpr = shape.head_dim // 2
    Q_HEADS: tl.constexpr = shape.kv_heads * shape.group
    token = program * HEADS // Q_HEADS
    first_head = program * HEADS % Q_HEADS
    head = first_head + tl.arange(0, HEADS)
    channel = tl.arange(0, shape.head_dim)
    gate = tl.load(qkv + _head_offset(token, Q_HEADS + 2 * shape.kv_heads + head, shape)[:, None] + channel)
    value_scale = tl.load(cache.value_scale)
    attended, best, total = _attend_to_new_tokens(token, first_head, qkv, cache, frequencies, score_scale, shape, HEADS)

    split = tl.arange(0, padded(tiling.splits))
    slot = (token * Q_HEADS + head)[:, None] * tiling.splits + split
    is_split = (split < tiling.splits)[None, :]
    row_lse = tl.where(is_split, collect(lse + slot, is_split).to(tl.float32, bitcast=True), -float("inf"))
    words = collect(parts + slot[:, :, None] * PART_WORDS + tl.arange(0, PART_WORDS), is_split[:, :, None])
    weights, decay, best, total = softmax_step(row_lse, 1.0, best, total)
    low = tl.sum(words.to(tl.int16).to(tl.float16, bitcast=True) * weights[:, :, None], 1)
    high = tl.sum((words >> 16).to(tl.int16).to(tl.float16, bitcast=True) * weights[:, :, None], 1)
    attended = (attended * decay + tl.join(low, high).reshape(HEADS, shape.head_dim)) * (value_scale / total)[:, None]

    attended *= tl.rsqrt(tl.sum(attended * attended, 1) / shape.head_dim + HEAD_NORM_EPSILON)[:, None]
    tl.store(
        out + (token * Q_HEADS + head)[:, None] * shape.head_dim + channel, attended * tl.sigmoid(gate.to(tl.float32))
    )


@triton.jit(do_not_specialize=["most_pages", "split_programs"])
def _attention_kernel(
    qkv: tl.tensor,
    cache: PagedCache,
    frequencies: tl.tensor,
    parts: tl.tensor,
    lse: tl.tensor,
    out: tl.tensor,
    most_pages: tl.tensor,
    split_programs: tl.tensor,
    score_scale: tl.tensor,
    shape: Geometry,
    tiling: AttentionTiling,
) -> None:
    grid_dependency_sync()
    program = tl.program_id(0)
    if program < split_programs:
        _attend_to_run(program, qkv, cache, frequencies, parts, lse, most_pages, score_scale, shape, tiling)
    else:
        _finish_heads(program - split_programs, qkv, cache, frequencies, parts, lse, out, score_scale, shape, tiling)


def general_attention(
    qkv: torch.Tensor, cache: PagedCache, rule: AttentionRule, tiling: AttentionTiling
) -> torch.Tensor:
    requests, q_len, _ = qkv.shape
    _, page, kv_heads, head_dim = cache.k.shape
    group = group_size(qkv, cache)
    heads = requests * q_len * kv_heads * group
    token_block = min(8, padded(q_len), max(1, MOST_SUMS // (group * head_dim)))
    split_programs = requests * tiling.splits * triton.cdiv(q_len, token_block) * kv_heads // tiling.kv_heads
    part_words = heads * tiling.splits * head_dim // 2
    mailbox = zeroed_scratch(part_words + heads * tiling.splits, qkv.device)
    out = qkv.new_empty(requests, q_len, kv_heads * group * head_dim)
    launch_kernel(
        _attention_kernel,
        (split_programs + heads // tiling.merged_heads,),
        *(qkv, cache, rope_frequencies(rule.rope_theta, head_dim, qkv.device), mailbox, mailbox[part_words:], out),
        *(cache.page_table.shape[1], split_programs, rule.scale_in_bits),
        compile_time(Geometry(q_len, kv_heads, group, head_dim, page, rule.window, rule.rope_theta != 0, token_block)),
        compile_time(tiling),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out
