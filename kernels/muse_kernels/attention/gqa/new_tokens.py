"""The norms and RoPE of the new tokens. The queries go to shared memory, and the keys and values to the cache.

A warp takes a head, of which lane i has channels i, i + 32 and so on.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.gqa.loads import cache_row, cached_head, page_and_offset, place_for_wgmma
from muse_kernels.attention.gqa.plan import PITCH_PADDING, Block, GqaBuffers, GqaPlan, Request, Segment
from muse_kernels.attention.rope import sine_and_cosine
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import (
    shared_base,
    store_global_byte,
    store_global_half,
    store_shared,
    store_shared_half,
)
from muse_kernels.hopper.numbers import LOG2_E, pack_e4m3, pack_pair, sum_of_squares
from muse_kernels.hopper.threads import Registers, as_word, lane_index, no_unroll, pinned, warp_reduce_sum


@gluon.constexpr_function
def _queries_at_once(rotated_channels: int) -> int:
    """Whose loads a warp has on their way together. A rotation loads six values for each channel."""
    return 8 if rotated_channels < 64 else 4


class NewToken(NamedTuple):
    slot: gl.tensor
    key: Registers
    value: Registers


@gluon.jit
def head_offset(
    request: Request, draft: gl.tensor, head: gl.tensor, WHICH: gl.constexpr, buffers: GqaBuffers
) -> gl.tensor:
    """Returns a head's offset in a tensor. `WHICH` counts through q, k, v, the gate and the output."""
    if buffers.starts is None:
        token = request.number.to(gl.int64) * buffers.strides[WHICH][0] + draft.to(gl.int64) * buffers.strides[WHICH][1]
    else:
        token = (request.first_token + draft).to(gl.int64) * buffers.strides[WHICH][1]
    return token + head.to(gl.int64) * buffers.strides[WHICH][2]


@gluon.jit
def is_query(row: gl.tensor, request: Request, block: Block, plan: GqaPlan) -> gl.tensor:
    return block.first_row + row < request.new_tokens * plan.group


@gluon.jit
def draft_and_head(row: gl.tensor, request: Request, block: Block, plan: GqaPlan) -> tuple[gl.tensor, gl.tensor]:
    query = gl.minimum(block.first_row + row, request.new_tokens * plan.group - 1)
    draft = gl.to_tensor(0) if plan.q_len == 1 else query // plan.group
    return draft, block.kv_head * plan.group + query - draft * plan.group


@gluon.jit
def query_address(row: gl.tensor, plan: GqaPlan) -> gl.tensor:
    """Returns the address in shared memory of one query of a narrow block."""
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
def _cosine_and_sine(angle: gl.tensor, position: gl.tensor, buffers: GqaBuffers, plan: GqaPlan) -> Registers:
    if buffers.weights.frequencies is not None:
        sine, cosine = sine_and_cosine(position.to(gl.float32) * gl.load(buffers.weights.frequencies + angle))
    else:
        angles = buffers.weights.cos_sin + position.to(gl.int64) * plan.rotated
        cosine, sine = _load_channels(angles, (angle, plan.rotated // 2 + angle))
    return cosine, sine


@gluon.jit
def _rotated(
    x: gl.tensor,
    channel: gl.tensor,
    head: gl.tensor,
    norm: gl.tensor,
    position: gl.tensor,
    buffers: GqaBuffers,
    plan: GqaPlan,
) -> gl.tensor:
    HALF: gl.constexpr = plan.rotated // 2
    rotating = gl.minimum(channel, plan.rotated - 1)
    if plan.rule.rotates_pairs:
        angle, partner = rotating // 2, rotating ^ 1
    else:
        angle, partner = rotating % HALF, (rotating + HALF) % plan.rotated
    cosine, sine = _cosine_and_sine(angle, position, buffers, plan)
    other = _weighted_channels(head, (partner,), norm)[0]
    return gl.where(channel < plan.rotated, x * cosine + other * gl.where(rotating < partner, -sine, sine), x)


@gluon.jit
def _normed_and_rotated(
    head: gl.tensor, norm: gl.tensor, position: gl.tensor, buffers: GqaBuffers, plan: GqaPlan
) -> Registers:
    """The norm's factor comes last, so that no load waits for it."""
    channels = _own_channels(plan)
    x = _weighted_channels(head, channels, norm)
    if plan.rotated:
        # Otherwise all that depends on the lane alone would stay in registers from one request to the next.
        lane = pinned(lane_index())
        x = [_rotated(x[i], lane + 32 * i, head, norm, position, buffers, plan) for i in indices(len(x))]
    if norm is not None or plan.rule.norms_all_heads:
        squares = warp_reduce_sum(sum_of_squares(_load_channels(head, channels)), 5)
        factor = gl.rsqrt(squares / plan.head_dim + plan.rule.norm_epsilon)
        x = [value * factor for value in x]
    return x


@gluon.jit
def _load_query(row: gl.tensor, request: Request, block: Block, buffers: GqaBuffers, plan: GqaPlan) -> Registers:
    """Loads this lane's channels of a query, followed by the head's sink if there are sinks."""
    draft, head = draft_and_head(row, request, block, plan)
    source = buffers.inputs.q + head_offset(request, draft, head, 0, buffers)
    query = _normed_and_rotated(source, buffers.weights.q_norm, request.length + draft, buffers, plan)
    if buffers.weights.sinks is not None:
        # By the row alone, since other warps may still be reading the sinks for the previous request.
        query += _load_channels(
            buffers.weights.sinks, (block.kv_head * plan.group + (block.first_row + row) % plan.group,)
        )
    return query


@gluon.jit
def _query_place(row: gl.tensor, PART: gl.constexpr, plan: GqaPlan) -> gl.tensor:
    """Returns the address in shared memory of this lane's channel in that part of 32 channels.

    A word of E4M3 keys has four adjacent channels, of which `mma.sync` takes the last two to be eight further on.
    """
    lane = lane_index()
    if plan.is_wide:
        place = shared_base() + place_for_wgmma(row, 4 * PART + (lane >> 3)) + 2 * (lane & 7)
    else:
        channel = lane & 17 | (lane & 12) >> 1 | (lane & 2) << 2 if plan.is_fp8 else lane
        place = query_address(row, plan) + 2 * (channel + 32 * PART)
    return place


@gluon.jit
def _store_query(query: Registers, row: gl.tensor, plan: GqaPlan) -> None:
    """Stores a query for the products. Beside E4M3 keys it is FP16, to which those widen in one instruction."""
    CHANNELS: gl.constexpr = plan.head_dim // 32
    for i in gl.static_range(CHANNELS):
        store_shared_half(_query_place(row, i, plan), pack_pair(query[i], 0.0, plan.mma_element))
    if len(query) > CHANNELS:
        store_shared(shared_base() + plan.sinks + 4 * row, (as_word(query[CHANNELS] * LOG2_E),), True)


@gluon.jit
def _load_new_token(draft: gl.tensor, request: Request, block: Block, buffers: GqaBuffers, plan: GqaPlan) -> NewToken:
    slot = gl.load(buffers.cache.new_rows + 2 * (request.first_token + draft))
    value = buffers.inputs.v + head_offset(request, draft, block.kv_head, 2, buffers)
    value = _load_channels(value, _own_channels(plan))
    key = buffers.inputs.k + head_offset(request, draft, block.kv_head, 1, buffers)
    key = _normed_and_rotated(key, buffers.weights.k_norm, request.length + draft, buffers, plan)
    return NewToken(slot, key, value)


@gluon.jit
def _store_cached(head: gl.tensor, x: Registers, scale: gl.tensor, plan: GqaPlan) -> None:
    channels = _own_channels(plan)
    for i in gl.static_range(len(x)):
        if plan.is_fp8:
            store_global_byte(head + channels[i], pack_e4m3((x[i] / scale, 0.0, 0.0, 0.0))[0])
        else:
            store_global_half(head + channels[i], pack_pair(x[i] / scale, 0.0, plan.element))


@gluon.jit
def _store_new_token(token: NewToken, scales: Registers, block: Block, buffers: GqaBuffers, plan: GqaPlan) -> None:
    if token.slot >= 0:
        page, offset = page_and_offset(token.slot, buffers, plan)
        for is_value in gl.static_range(2):
            head = cached_head(cache_row(page, offset, is_value, buffers), is_value, block, buffers)
            _store_cached(head, token.value if is_value else token.key, scales[is_value], plan)


@gluon.jit
def _own_rows_from(first: gl.tensor, plan: GqaPlan) -> Registers:
    COUNT: gl.constexpr = min((plan.rows - 1) // plan.warps + 1, _queries_at_once(plan.rotated))
    return [gl.minimum(first + i * plan.warps, plan.rows - 1) for i in indices(COUNT)]


@gluon.jit
def prepare_new_tokens(
    segment: Segment, scales: Registers, block: Block, warp: gl.tensor, buffers: GqaBuffers, plan: GqaPlan
) -> None:
    """Every CTA that will read a new key stores them all, with the same bits, so that none waits for another."""
    request = segment.request
    if plan.has_new_keys:
        first = _load_new_token(gl.minimum(warp, request.new_tokens - 1), request, block, buffers, plan)
    for first_row in range(0, plan.rows, _queries_at_once(plan.rotated) * plan.warps):
        no_unroll()
        rows = _own_rows_from(first_row + warp, plan)
        queries = [_load_query(row, request, block, buffers, plan) for row in rows]
        for i in gl.static_range(len(rows)):
            _store_query(queries[i], rows[i], plan)
    if plan.has_new_keys:  # noqa: SIM102 (the first is known at compile time)
        if (segment.end > request.length) & (warp < request.new_tokens):
            _store_new_token(first, scales, block, buffers, plan)
            if plan.q_len > plan.warps:
                for draft in range(warp + plan.warps, request.new_tokens, plan.warps):
                    no_unroll()
                    token = _load_new_token(draft, request, block, buffers, plan)
                    _store_new_token(token, scales, block, buffers, plan)
