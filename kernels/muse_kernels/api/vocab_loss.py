"""Cross-entropy over a vocabulary, with label smoothing and a z loss, from the hidden states."""

from typing import Any

import torch
import torch.nn.functional as F

from muse_kernels.api.checks import BF16, require_tensor, require_weight
from muse_kernels.api.pipelines import bias_or_zeros, on_device_of
from muse_kernels.pipelines.vocab_loss.launches import Terms, run_vocab_backward, run_vocab_loss, run_vocab_loss_grad

Tensor = torch.Tensor


def _require_inputs(hidden: Tensor, weight: Tensor, targets: Tensor) -> None:
    require_weight("hidden", hidden, BF16, ("rows", "width"))
    require_weight("weight", weight, BF16, ("vocabulary", hidden.shape[1]), hidden.device)
    require_tensor("targets", targets, torch.int64, hidden.shape[:1], hidden.device)


def vocab_loss_grad(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    *,
    smoothing: float = 0.0,
    logit_scale: float = 1.0,
    z_scale: float = 0.0,
    ignore_index: int = -100,
) -> tuple[Tensor, Tensor]:
    """The FP32 mean loss of the rows that are not ignored, and its gradient with respect to `hidden`.

    `hidden [rows, width]`, `weight [vocabulary, width]` and `bias [vocabulary]` are BF16, and `targets [rows]` is
    int64. The logits are `logit_scale * (hidden @ weight.T + bias)`. `bias` may be None, and a bias of -inf rules a
    word out. `smoothing` and `ignore_index` are as in `F.cross_entropy`, and each row's loss gains `z_scale` times the
    square of its log-sum-exp.
    """
    _require_inputs(hidden, weight, targets)
    bias = bias_or_zeros(bias, BF16, weight.shape[:1], hidden.device)
    terms = float(smoothing), float(logit_scale), float(z_scale), int(ignore_index)
    loss, gradient = on_device_of("hidden", run_vocab_loss_grad, hidden, weight, bias, targets.contiguous(), *terms)
    return loss, gradient


def _plain_loss(hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, terms: Terms) -> Tensor:
    """The same loss from FP32 logits in PyTorch, which autograd can differentiate any number of times."""
    smoothing, logit_scale, z_scale, ignore_index = terms
    with torch.autocast(hidden.device.type, enabled=False):
        logits = logit_scale * F.linear(hidden.float(), weight.float(), bias.float())
    total = F.cross_entropy(logits, targets, ignore_index=ignore_index, reduction="sum", label_smoothing=smoothing)
    is_kept = targets != ignore_index
    total = total + z_scale * logits.logsumexp(1).where(is_kept, 0).square().sum()
    return total / is_kept.sum().clamp_min(1)


def _differentiable_gradients(
    inputs: tuple[Tensor, ...], targets: Tensor, terms: Terms, upstream: Tensor
) -> list[Tensor | None]:
    # Views keep apart inputs that are one tensor or derive from one another, as `hidden` does from a tied embedding.
    hidden, weight, bias = views = [tensor.view_as(tensor) for tensor in inputs]
    wanted = [view for view in views if view.requires_grad]
    loss = _plain_loss(hidden, weight, bias, targets, terms)
    gradients = iter(torch.autograd.grad(loss, wanted, upstream, create_graph=True))
    return [next(gradients) if view.requires_grad else None for view in views]


class _VocabLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, terms: Terms) -> Tensor:
        loss, *kept = on_device_of("hidden", run_vocab_loss, hidden, weight, bias, targets, terms, True)
        ctx.save_for_backward(hidden, weight, bias, targets, *kept)
        ctx.terms = terms
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, *kept = ctx.saved_tensors
        if torch.is_grad_enabled():  # under `create_graph=True`; to autograd, the kernels' gradients are constants
            return *_differentiable_gradients((hidden, weight, bias), targets, ctx.terms, upstream), None, None
        wanted = ctx.needs_input_grad[:3]
        return *run_vocab_backward(hidden, weight, targets, ctx.terms, kept, upstream, wanted), None, None


def vocab_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    *,
    smoothing: float = 0.0,
    logit_scale: float = 1.0,
    z_scale: float = 0.0,
    ignore_index: int = -100,
) -> Tensor:
    """`vocab_loss_grad`'s loss from the same arguments, with gradients for `hidden`, `weight` and `bias`.

    Under `create_graph=True` they come from PyTorch, with all the logits in FP32, and can be differentiated again.
    """
    _require_inputs(hidden, weight, targets)
    bias = bias_or_zeros(bias, BF16, weight.shape[:1], hidden.device)
    terms = Terms(float(smoothing), float(logit_scale), float(z_scale), int(ignore_index))
    if torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad or bias.requires_grad):
        return _VocabLoss.apply(hidden, weight, bias, targets.contiguous(), terms)
    return on_device_of("hidden", run_vocab_loss, hidden, weight, bias, targets.contiguous(), terms, False)[0]
