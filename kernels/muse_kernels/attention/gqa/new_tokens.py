"""The norms and RoPE of the new tokens, and the store of their keys and values."""

import triton
import triton.language as tl

from muse_kernels.attention.gqa.problem import GqaInputs, GqaRule, GqaShape, GqaWeights
from muse_kernels.attention.problem import PagedCache
from muse_kernels.attention.steps import rounded_to_e4m3
from muse_kernels.hopper.compile_time import padded
from muse_kernels.hopper.launch import grid_dependency_sync


@triton.jit
def head_offset(token: tl.tensor, head: tl.tensor, strides: tl.tuple, shape: GqaShape) -> tl.tensor:
    token = token.to(tl.int64)
    return token // shape.q_len * strides[0] + token % shape.q_len * strides[1] + head * strides[2]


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
        is_rotated, row = channel < shape.rotated, cos_sin + position.to(tl.int64) * shape.rotated
        cosine = tl.load(row + angle, is_rotated, 1.0).to(tl.float32)
        sine = tl.load(row + HALF + angle, is_rotated, 0.0).to(tl.float32)
        other = _normed(heads, tl.where(is_rotated, partner, channel), norm, rule, shape)
        x = x * cosine + other * tl.where(channel < partner, -sine, sine)
    return x


@triton.jit
def _store_cached(at: tl.tensor, x: tl.tensor, scale: tl.tensor, is_stored: tl.tensor) -> None:
    if scale is not None:
        x /= tl.load(scale)
    if at.dtype.element_ty == tl.float8e4nv:
        x = rounded_to_e4m3(x)
    tl.store(at, x.to(at.dtype.element_ty), is_stored)


@triton.jit
def new_tokens_kernel(
    inputs: GqaInputs,
    strides: tl.tuple,
    cache: PagedCache,
    weights: GqaWeights,
    queries: tl.tensor,
    rule: GqaRule,
    shape: GqaShape,
) -> None:
    """One KV head of one token. `queries` are `[tokens, query heads, head_dim]`."""
    token, kv_head, channel = tl.program_id(0), tl.program_id(1), tl.arange(0, shape.head_dim)
    grid_dependency_sync()
    position = tl.load(cache.lengths + token // shape.q_len) + token % shape.q_len
    head = kv_head * shape.group + tl.minimum(tl.arange(0, padded(shape.group)), shape.group - 1)
    q = inputs.q + head_offset(token, head, strides[0], shape)
    q = _normed_and_rotated(q, weights.q_norm, weights.cos_sin, position, rule, shape)
    tl.store(
        queries + (token.to(tl.int64) * shape.kv_heads * shape.group + head)[:, None] * shape.head_dim + channel, q
    )

    if inputs.k is not None:
        own, slot = kv_head + tl.arange(0, 1), tl.load(cache.new_rows + token)
        k = inputs.k + head_offset(token, own, strides[1], shape)
        k = _normed_and_rotated(k, weights.k_norm, weights.cos_sin, position, rule, shape)
        v = tl.load(inputs.v + head_offset(token, own, strides[2], shape)[:, None] + channel).to(tl.float32)
        at = (slot * shape.kv_heads + own)[:, None] * shape.head_dim + channel
        _store_cached(cache.k + at, k, cache.key_scale, slot >= 0)
        _store_cached(cache.v + at, v, cache.value_scale, slot >= 0)
