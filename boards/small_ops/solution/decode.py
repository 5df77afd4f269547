"""A program takes one head of one request. Each row of its tile keeps a softmax of its own until the end."""

import torch
import triton
import triton.language as tl


@triton.jit
def _new_row(x: tl.tensor, strides: tl.tuple) -> tl.tensor:
    return tl.load(x + tl.program_id(1) * strides[0] + tl.program_id(0) * strides[2] + tl.arange(0, 64) * strides[3])


@triton.jit
def _decode_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    new_lengths: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    capacity: int,
    HEADS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    head, request, channel, lane = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, 64), tl.arange(0, TILE)
    query, key, value = _new_row(q, q_strides).to(tl.float32) / 8, _new_row(k, k_strides), _new_row(v, v_strides)
    length, first = tl.load(lengths + request), (request * capacity * HEADS + head) * 64
    tl.store(k_cache + first + length * HEADS * 64 + channel, key)
    tl.store(v_cache + first + length * HEADS * 64 + channel, value)
    tl.store(new_lengths + request, length + 1, head == 0)

    # The new token's weight is shared out among the rows, so that none of them starts empty.
    highest = tl.zeros([TILE], tl.float32) + tl.sum(query * key.to(tl.float32))
    weight_sum = tl.full([TILE], 1 / TILE, tl.float32)
    total = weight_sum[:, None] * value.to(tl.float32)[None, :]
    for step in tl.range(tl.cdiv(length, TILE), num_stages=3):
        position = lane + step * TILE
        places, is_cached = first + position[:, None] * (HEADS * 64) + channel[None, :], position < length
        scores = tl.sum(tl.load(k_cache + places, is_cached[:, None], 0.0).to(tl.float32) * query[None, :], 1)
        scores = tl.where(is_cached, scores, float("-inf"))
        higher = tl.maximum(highest, scores)
        weights, decay = tl.exp(scores - higher), tl.exp(highest - higher)
        values = tl.load(v_cache + places, is_cached[:, None], 0.0).to(tl.float32)
        total = total * decay[:, None] + weights[:, None] * values
        highest, weight_sum = higher, weight_sum * decay + weights
    shares = tl.exp(highest - tl.max(highest))
    result = tl.sum(total * shares[:, None], 0) / tl.sum(weight_sum * shares)
    tl.store(out + (request * HEADS + head) * 64 + channel, result.to(tl.bfloat16))


def decode(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    lengths: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    (batch, capacity, heads, _), outputs = k_cache.shape, (q.new_empty(q.shape), torch.empty_like(lengths))
    strides = q.stride(), k.stride(), v.stride()
    _decode_kernel[heads, batch](
        q, k, v, k_cache, v_cache, lengths, *outputs, *strides, capacity, heads, 128, num_warps=8
    )
    return outputs
