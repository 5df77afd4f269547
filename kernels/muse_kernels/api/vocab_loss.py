"""Cross-entropy over a vocabulary, with label smoothing and a z loss, from the hidden states."""

from typing import Any

import torch
from torch.autograd.function import once_differentiable

from muse_kernels.api.checks import BF16, require_tensor, require_weight
from muse_kernels.api.pipelines import on_device_of
from muse_kernels.pipelines.vocab_loss.launches import run_vocab_loss_grad

Tensor = torch.Tensor
Terms = tuple[float, float, float, int]  # the smoothing, the logits' scale, the z loss's, and the ignored target


def _require_inputs(hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> None:
    require_weight("hidden", hidden, BF16, ("rows", "width"))
    require_weight("weight", weight, BF16, ("vocabulary", hidden.shape[1]), hidden.device)
    require_tensor("bias", bias, BF16, weight.shape[:1], hidden.device)
    require_tensor("targets", targets, torch.int64, hidden.shape[:1], hidden.device)


def vocab_loss_grad(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    targets: Tensor,
    *,
    smoothing: float = 0.0,
    logit_scale: float = 1.0,
    z_scale: float = 0.0,
    ignore_index: int = -100,
) -> tuple[Tensor, Tensor]:
    """The FP32 mean loss of the rows that are not ignored, and its gradient with respect to `hidden`."""
    _require_inputs(hidden, weight, bias, targets)
    terms = float(smoothing), float(logit_scale), float(z_scale), int(ignore_index)
    loss, gradient = on_device_of("hidden", run_vocab_loss_grad, hidden, weight, bias, targets.contiguous(), *terms)
    return loss, gradient


class _VocabLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, terms: Terms) -> Tensor:
        keeps_slopes = any(ctx.needs_input_grad[1:3])
        loss, *kept = on_device_of("hidden", run_vocab_loss_grad, hidden, weight, bias, targets, *terms, keeps_slopes)
        ctx.save_for_backward(hidden, targets, *kept)
        _, ctx.logit_scale, _, ctx.ignore_index = terms
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, targets, gradient, *slopes = ctx.saved_tensors
        factor = upstream * ctx.logit_scale / (targets != ctx.ignore_index).sum().clamp_min(1)
        of_weight = slopes[0].T @ hidden * factor if ctx.needs_input_grad[1] else None
        of_bias = slopes[0].sum(0, dtype=torch.float32) * factor if ctx.needs_input_grad[2] else None
        return gradient * upstream, of_weight, of_bias, None, None


def vocab_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    targets: Tensor,
    *,
    smoothing: float = 0.0,
    logit_scale: float = 1.0,
    z_scale: float = 0.0,
    ignore_index: int = -100,
) -> Tensor:
    """`vocab_loss_grad`'s loss, for autograd. It has gradients for `hidden`, `weight` and `bias`."""
    _require_inputs(hidden, weight, bias, targets)
    terms = float(smoothing), float(logit_scale), float(z_scale), int(ignore_index)
    return _VocabLoss.apply(hidden, weight, bias, targets.contiguous(), terms)
