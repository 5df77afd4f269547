"""PyTorch's own flash attention, as in the baseline."""

import torch
import torch.nn.functional as F


def prefill(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, ...]:
    by_head = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True)
    return (by_head.transpose(1, 2).contiguous(),)
