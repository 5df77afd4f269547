"""Causal attention with an online softmax. The tiles with the most keys start first."""

import torch
import triton
import triton.language as tl

SCORE_SCALE = tl.constexpr(1.4426950408889634 / 8)  # for `exp2`


@triton.jit
def _rows(x: tl.tensor, strides: tl.tuple, position: tl.tensor, length: int) -> tl.tensor:
    x += tl.program_id(1).to(tl.int64) * strides[0] + tl.program_id(0) * strides[2]
    places = position.to(tl.int64)[:, None] * strides[1] + tl.arange(0, 64)[None, :] * strides[3]
    return tl.load(x + places, position[:, None] < length, 0.0)


@triton.jit
def _prefill_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    length: int,
    TILE: tl.constexpr,
) -> None:
    tile = tl.num_programs(2) - 1 - tl.program_id(2)
    position = tl.arange(0, TILE) + tile * TILE
    queries, total = _rows(q, q_strides, position, length), tl.zeros([TILE, 64], tl.float32)
    highest, weight_sum = tl.full([TILE], float("-inf"), tl.float32), tl.zeros([TILE], tl.float32)
    for step in range(tile + 1):
        key = tl.arange(0, TILE) + step * TILE
        scores = tl.dot(queries, _rows(k, k_strides, key, length).T) * SCORE_SCALE
        scores = tl.where(key[None, :] <= position[:, None], scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
        total = tl.dot(weights.to(tl.bfloat16), _rows(v, v_strides, key, length), total * decay[:, None])
        highest, weight_sum = higher, weight_sum * decay + tl.sum(weights, 1)
    row = (tl.program_id(1).to(tl.int64) * length + position) * tl.num_programs(0) + tl.program_id(0)
    result = (total / weight_sum[:, None]).to(tl.bfloat16)
    tl.store(out + row[:, None] * 64 + tl.arange(0, 64)[None, :], result, position[:, None] < length)


def prefill(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, ...]:
    (batch, length, heads, _), out, tile = q.shape, q.new_empty(q.shape), 64
    _prefill_kernel[heads, batch, triton.cdiv(length, tile)](
        q, k, v, out, q.stride(), k.stride(), v.stride(), length, tile
    )
    return (out,)
