# okc: problem=top_k
"""Each token's four experts with the highest `scores + bias`, the best first, as int64 `[tokens, 4]`.

`prepare(weights)` gets FP32 `weights["bias"] [64]`, and `kernel_fn(data, state)` FP32 `data["scores"] [tokens, 64]`.
"""

import torch


def prepare(weights: dict[str, torch.Tensor]) -> torch.Tensor:
    return weights["bias"]


def kernel_fn(data: dict[str, torch.Tensor], bias: torch.Tensor) -> torch.Tensor:
    scores, chosen = data["scores"] + bias, []
    for _ in range(4):
        chosen.append(scores.argmax(dim=1, keepdim=True))
        scores.scatter_(1, chosen[-1], -torch.inf)
    return torch.cat(chosen, dim=1)
