"""FP32 products, a block of queries at a time, so that the keys after a block are never multiplied.

They need no BF16 instructions, without which two BF16 products take twenty times as long.
"""

import functools

import torch

BLOCK = 64


@functools.lru_cache(maxsize=8)
def _causal_mask(length: int) -> torch.Tensor:
    return torch.full((length, length), -torch.inf).triu_(1)


def _by_head(x: torch.Tensor) -> torch.Tensor:
    """`[batch, length, heads, 64]` -> FP32 `[batch * heads, length, 64]`."""
    return x.transpose(1, 2).to(torch.float32, memory_format=torch.contiguous_format).flatten(0, 1)


def prefill(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, ...]:
    (batch, length, heads, _), out = q.shape, q.new_empty(q.shape)
    queries, keys, values, mask = _by_head(q), _by_head(k).mT, _by_head(v), _causal_mask(length)
    for start in range(0, length, BLOCK):
        end = start + BLOCK
        scores = torch.baddbmm(mask[start:end, :end], queries[:, start:end], keys[:, :, :end], alpha=1 / 8)
        attended = torch.bmm(torch.softmax(scores, dim=2, out=scores), values[:, :end])
        out[:, start:end].transpose(1, 2).copy_(attended.unflatten(0, (batch, heads)))
    return (out,)
