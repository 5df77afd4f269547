# okc: problem=vocab_loss_grad
"""Cross-entropy with label smoothing and a z loss, as an FP32 scalar, and its BF16 gradient with respect to `hidden`.

`data` has BF16 `hidden [rows, width]`, `weight [vocabulary, width]` and `bias [vocabulary]`, int64 `targets [rows]`,
the floats `smoothing`, `logit_scale` and `z_scale`, and the integer `ignore_index`. The logits stay FP32. The loss is
the mean over the rows that are not ignored, and the gradient is zero in the others.

A floating or packed input of two or more dimensions may be a strided view. Outputs are contiguous. A floating one may
have a relative L2 error of 0.01 and, outside the timed workloads, five times that in a row.
"""

from typing import Any

import torch
import torch.nn.functional as F


def kernel_fn(data: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    smoothing, scale, z = data["smoothing"], data["logit_scale"], data["z_scale"]
    weight, is_kept = data["weight"].float(), (data["targets"] != data["ignore_index"])[:, None]
    targets, shares = data["targets"][:, None] * is_kept, is_kept / is_kept.sum().clamp_min(1)
    logits = scale * F.linear(data["hidden"].float(), weight, data["bias"].float())
    lse = logits.logsumexp(dim=1, keepdim=True)
    losses = lse - (1 - smoothing) * logits.gather(1, targets) - smoothing * logits.mean(1, keepdim=True) + z * lse**2
    slopes = (1 + 2 * z * lse) * (logits - lse).exp() - smoothing / len(weight)
    slopes.scatter_add_(1, targets, torch.full_like(lse, smoothing - 1))
    return (losses * shares).sum(), (scale * shares * (slopes @ weight)).bfloat16()
