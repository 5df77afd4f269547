"""A request at a time, so that only its cached rows are read and no mask is needed."""

import torch


def _attend(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`query` is `[heads, 1, 64]`, scaled, and the others are `[positions, heads, 64]`."""
    weights = torch.bmm(query, keys.float().permute(1, 2, 0)).softmax(dim=2)
    return torch.bmm(weights, values.float().transpose(0, 1))


def decode(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    lengths: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    queries, outputs = q.transpose(1, 2).float().div_(8), []
    for request, length in enumerate(lengths.tolist()):
        keys, values = k_cache[request, : length + 1], v_cache[request, : length + 1]
        keys[length], values[length] = k[request, 0], v[request, 0]
        outputs.append(_attend(queries[request], keys, values))
    return torch.stack(outputs).view(q.shape).bfloat16(), lengths + 1
