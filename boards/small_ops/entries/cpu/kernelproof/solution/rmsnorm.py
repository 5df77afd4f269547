"""One FP32 copy gives the norms and is then scaled in place."""

import torch


def rmsnorm(x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
    rows = x.to(torch.float32, memory_format=torch.contiguous_format)
    factors = torch.linalg.vector_norm(rows, dim=2).square_().div_(x.shape[2]).add_(1e-5).rsqrt_()
    return rows.mul_(factors[..., None]).mul_(weight.float()).bfloat16(), factors
