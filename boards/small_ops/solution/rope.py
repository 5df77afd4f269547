"""A program works out one position's angles, and turns all its heads of both tensors by them."""

import torch
import triton
import triton.language as tl

LOG_THETA = tl.constexpr(9.210340371976184)  # of 10,000


@triton.jit
def _turn(
    x: tl.tensor, strides: tl.tuple, out: tl.tensor, cos: tl.tensor, sin: tl.tensor, heads: int, HEADS: tl.constexpr
) -> None:
    position, request = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    head, channel = tl.arange(0, HEADS)[:, None], tl.arange(0, 64)[None, :]
    x += request * strides[0] + position * strides[1]
    values = tl.load(x + head * strides[2] + channel * strides[3], head < heads, 0.0)
    even, odd = values.to(tl.float32).reshape(HEADS, 32, 2).split()
    turned = tl.interleave(even * cos - odd * sin, even * sin + odd * cos)
    row = request * tl.num_programs(0) + position
    tl.store(out + (row * heads + head) * 64 + channel, turned.to(tl.bfloat16), head < heads)


@triton.jit
def _rope_kernel(
    q: tl.tensor,
    k: tl.tensor,
    positions: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    heads: int,
    HEADS: tl.constexpr,
) -> None:
    position = tl.load(positions + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)).to(tl.float32)
    angles = position * tl.exp(tl.arange(0, 32)[None, :] * (-LOG_THETA / 32))
    cos, sin = tl.cos(angles), tl.sin(angles)
    _turn(q, q_strides, q_out, cos, sin, heads, HEADS)
    _turn(k, k_strides, k_out, cos, sin, heads, HEADS)


def rope(q: torch.Tensor, k: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, ...]:
    (batch, length, heads, _), outputs = q.shape, (q.new_empty(q.shape), k.new_empty(k.shape))
    _rope_kernel[length, batch](q, k, positions, *outputs, q.stride(), k.stride(), heads, triton.next_power_of_2(heads))
    return outputs
