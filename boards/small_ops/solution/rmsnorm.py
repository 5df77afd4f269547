"""A program keeps its row in registers, so it is read once."""

import torch
import triton
import triton.language as tl


@triton.jit
def _rmsnorm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    factors: tl.tensor,
    strides: tl.tuple,
    width: int,
    WIDTH: tl.constexpr,
) -> None:
    position, request, channel = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.arange(0, WIDTH)
    row = request * tl.num_programs(0) + position
    values = tl.load(x + request * strides[0] + position * strides[1] + channel * strides[2], channel < width, 0.0)
    values = values.to(tl.float32)
    factor = tl.rsqrt(tl.sum(values * values) / width + 1e-5)
    gains = tl.load(weight + channel, channel < width).to(tl.float32)
    tl.store(out + row * width + channel, (values * factor * gains).to(tl.bfloat16), channel < width)
    tl.store(factors + row, factor)


def rmsnorm(x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
    batch, length, width = x.shape
    out, factors = x.new_empty(x.shape), x.new_empty(batch, length, dtype=torch.float32)
    _rmsnorm_kernel[length, batch](x, weight, out, factors, x.stride(), width, triton.next_power_of_2(width))
    return out, factors
