"""Two batched BF16 products. At these lengths they beat flash attention, if the processor has BF16 instructions."""

import torch


def prefill(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, ...]:
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q / 8, k, v))
    scores = q @ k.mT
    scores += q.new_full(scores.shape[2:], -torch.inf).triu_(1)
    return ((scores.softmax(dim=3) @ v).transpose(1, 2).contiguous(),)
