"""The board's entry point."""

from typing import Any

import torch

from muse_kernels.pipelines.vocab_loss.launches import run_vocab_loss_grad


def kernel_fn(data: dict[str, Any]) -> tuple[torch.Tensor, ...]:
    return run_vocab_loss_grad(**data)
