"""Scratch memory that is zero before a launch and that the launch leaves zero again."""

import functools
from collections.abc import Callable
from contextvars import ContextVar

import torch

from muse_kernels.hopper.compile_time import padded

LEAST_SCRATCH_WORDS = 1024
ScratchSource = Callable[[int, torch.device], torch.Tensor]  # at least that many int32 zeros
SCRATCH_SOURCE: ContextVar[ScratchSource | None] = ContextVar("scratch source", default=None)


@functools.cache  # never freed: captured graphs hold the address
def _device_zeros(words: int, device: torch.device) -> torch.Tensor:
    return torch.zeros(words, dtype=torch.int32, device=device)


def zeroed_scratch(words: int, device: torch.device) -> torch.Tensor:
    """Unless another source is set, launches on one device share these buffers and must run one after another."""
    source = SCRATCH_SOURCE.get()
    return source(words, device) if source else _device_zeros(padded(max(words, LEAST_SCRATCH_WORDS)), device)
