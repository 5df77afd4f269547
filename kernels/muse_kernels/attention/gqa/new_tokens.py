"""The norms and RoPE of the new tokens. The queries go to shared memory, and the keys and values to the cache.

A warp takes a head, of which lane i has channels i, i + 32 and so on.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.gqa.plan import PITCH_PADDING, Block, GqaBuffers, GqaPlan, Segment
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import (
    shared_base,
    store_global_byte,
    store_global_half,
    store_shared,
    store_shared_half,
)
from muse_kernels.hopper.numbers import LOG2_E, pack_bf16, pack_e4m3, pack_fp16, sum_of_squares
from muse_kernels.hopper.threads import Registers, as_word, lane_index, no_unroll, pinned, warp_reduce_sum


class NewToken(NamedTuple):
    cache_row: gl.tensor
    key: Registers
    value: Registers


@gluon.jit
def head_offset(request: gl.tensor, draft: gl.tensor, head: gl.tensor, strides: gl.tuple) -> gl.tensor:
    return request.to(gl.int64) * strides[0] + draft.to(gl.int64) * strides[1] + head.to(gl.int64) * strides[2]


@gluon.jit
def is_query(row: gl.tensor, block: Block, plan: GqaPlan) -> gl.tensor:
    return block.first_row + row < plan.q_len * plan.group


@gluon.jit
def draft_and_head(row: gl.tensor, block: Block, plan: GqaPlan) -> tuple[gl.tensor, gl.tensor]:
    query = gl.minimum(block.first_row + row, plan.q_len * plan.group - 1)
    draft = gl.to_tensor(0) if plan.q_len == 1 else query // plan.group
    return draft, block.kv_head * plan.group + query - draft * plan.group


@gluon.jit
def query_address(row: gl.tensor, plan: GqaPlan) -> gl.tensor:
    return shared_base() + row * (2 * plan.head_dim + PITCH_PADDING)


@gluon.jit
def _own_channels(plan: GqaPlan) -> Registers:
    return [lane_index() + 32 * i for i in indices(plan.head_dim // 32)]


@gluon.jit
def _load_channels(head: gl.tensor, channels: Registers) -> Registers:
    return [gl.load(head + channel).to(gl.float32) for channel in channels]


@gluon.jit
def _weighted_channels(head: gl.tensor, channels: Registers, norm: gl.tensor) -> Registers:
    x = _load_channels(head, channels)
    if norm is not None:
        weights = _load_channels(norm, channels)
        x = [x[i] * weights[i] for i in indices(len(x))]
    return x


@gluon.jit
def _rotated(
    x: gl.tensor, channel: gl.tensor, head: gl.tensor, norm: gl.tensor, angles: gl.tensor, plan: GqaPlan
) -> gl.tensor:
    HALF: gl.constexpr = plan.rotated // 2
    own = gl.minimum(channel, plan.rotated - 1)
    if plan.rule.rotates_pairs:
        angle, partner = own // 2, own ^ 1
    else:
        angle, partner = own % HALF, (own + HALF) % plan.rotated
    cosine, sine = _load_channels(angles, (angle, HALF + angle))
    other = _weighted_channels(head, (partner,), norm)[0]
    return gl.where(channel < plan.rotated, x * cosine + other * gl.where(own < partner, -sine, sine), x)


@gluon.jit
def _normed_and_rotated(
    head: gl.tensor, norm: gl.tensor, cos_sin: gl.tensor, position: gl.tensor, plan: GqaPlan
) -> Registers:
    """The norm's factor comes last, so that no load waits for it."""
    channels = _own_channels(plan)
    x = _weighted_channels(head, channels, norm)
    if cos_sin is not None:
        angles = cos_sin + position.to(gl.int64) * plan.rotated
        # Otherwise all that depends on the lane alone would stay in registers from one request to the next.
        lane = pinned(lane_index())
        x = [_rotated(x[i], lane + 32 * i, head, norm, angles, plan) for i in indices(len(x))]
    if norm is not None:
        squares = warp_reduce_sum(sum_of_squares(_load_channels(head, channels)), 5)
        factor = gl.rsqrt(squares / plan.head_dim + plan.rule.norm_epsilon)
        x = [own * factor for own in x]
    return x


@gluon.jit
def _load_query(row: gl.tensor, segment: Segment, block: Block, buffers: GqaBuffers, plan: GqaPlan) -> Registers:
    """This lane's channels, and then the head's sink if there are any."""
    draft, head = draft_and_head(row, block, plan)
    source = buffers.inputs.q + head_offset(segment.request, draft, head, buffers.strides[0])
    query = _normed_and_rotated(source, buffers.weights.q_norm, buffers.weights.cos_sin, segment.length + draft, plan)
    if buffers.weights.sinks is not None:
        query += _load_channels(buffers.weights.sinks, (head,))
    return query


@gluon.jit
def _store_query(query: Registers, row: gl.tensor, plan: GqaPlan) -> None:
    """As FP16 for E4M3 keys, which widen to that in one instruction.

    A word of such keys has four adjacent channels, of which the MMA takes the last two to be eight further on.
    """
    CHANNELS: gl.constexpr = plan.head_dim // 32
    lane = lane_index()
    place = lane & 17 | (lane & 12) >> 1 | (lane & 2) << 2 if plan.is_fp8 else lane
    for i in gl.static_range(CHANNELS):
        word = pack_fp16(query[i], 0.0) if plan.is_fp8 else pack_bf16(query[i], 0.0)
        store_shared_half(query_address(row, plan) + 2 * (place + 32 * i), word)
    if len(query) > CHANNELS:
        store_shared(shared_base() + plan.sinks + 4 * row, (as_word(query[CHANNELS] * LOG2_E),), True)


@gluon.jit
def _load_new_token(draft: gl.tensor, segment: Segment, block: Block, buffers: GqaBuffers, plan: GqaPlan) -> NewToken:
    cache_row = gl.load(buffers.cache.new_rows + 2 * (segment.request * plan.q_len + draft))
    value = buffers.inputs.v + head_offset(segment.request, draft, block.kv_head, buffers.strides[2])
    value = _load_channels(value, _own_channels(plan))
    key = buffers.inputs.k + head_offset(segment.request, draft, block.kv_head, buffers.strides[1])
    key = _normed_and_rotated(key, buffers.weights.k_norm, buffers.weights.cos_sin, segment.length + draft, plan)
    return NewToken(cache_row, key, value)


@gluon.jit
def _store_cached(head: gl.tensor, x: Registers, scale: gl.tensor, plan: GqaPlan) -> None:
    channels = _own_channels(plan)
    for i in gl.static_range(len(x)):
        if plan.is_fp8:
            store_global_byte(head + channels[i], pack_e4m3((x[i] / scale, 0.0, 0.0, 0.0))[0])
        else:
            store_global_half(head + channels[i], pack_bf16(x[i] / scale, 0.0))


@gluon.jit
def _store_new_token(token: NewToken, scales: Registers, block: Block, buffers: GqaBuffers, plan: GqaPlan) -> None:
    if token.cache_row >= 0:
        head = (token.cache_row.to(gl.int64) * plan.kv_heads + block.kv_head) * plan.head_dim
        _store_cached(buffers.cache.k + head, token.key, scales[0], plan)
        _store_cached(buffers.cache.v + head, token.value, scales[1], plan)


@gluon.jit
def prepare_new_tokens(
    segment: Segment, scales: Registers, block: Block, warp: gl.tensor, buffers: GqaBuffers, plan: GqaPlan
) -> None:
    """Every CTA that will read a new key stores them all, with the same bits, so that none waits for another."""
    rows = [gl.minimum(warp + i * plan.warps, plan.rows - 1) for i in indices((plan.rows - 1) // plan.warps + 1)]
    queries = [_load_query(row, segment, block, buffers, plan) for row in rows]
    if plan.has_new_keys:
        first = _load_new_token(gl.minimum(warp, plan.q_len - 1), segment, block, buffers, plan)
    for i in gl.static_range(len(rows)):
        _store_query(queries[i], rows[i], plan)
    if plan.has_new_keys:  # noqa: SIM102 (the first is known at compile time)
        if (segment.end > segment.length) & (warp < plan.q_len):
            _store_new_token(first, scales, block, buffers, plan)
            if plan.q_len > plan.warps:
                for draft in range(warp + plan.warps, plan.q_len, plan.warps):
                    no_unroll()
                    token = _load_new_token(draft, segment, block, buffers, plan)
                    _store_new_token(token, scales, block, buffers, plan)
