"""Scratch memory that is zero before a launch and that the launch leaves zero again."""

import functools
from collections.abc import Callable
from contextvars import ContextVar

import torch

ScratchSource = Callable[[int, torch.device], torch.Tensor]  # that many int32 zeros
SCRATCH_SOURCE: ContextVar[ScratchSource | None] = ContextVar("scratch source", default=None)


@functools.cache  # never freed: captured graphs hold the address
def _device_zeros(words: int, device: torch.device) -> torch.Tensor:
    return torch.zeros(words, dtype=torch.int32, device=device)


def zeroed_scratch(words: int, device: torch.device) -> torch.Tensor:
    """Unless another source is set, launches on one device share these buffers and must run one after another."""
    return (SCRATCH_SOURCE.get() or _device_zeros)(1 << max(10, (words - 1).bit_length()), device)
