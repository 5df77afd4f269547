"""Scratch memory that is zero before a launch and that the launch leaves zero again."""

import functools

import torch


@functools.cache  # never freed: captured graphs hold the address
def _zeros(words: int, device: torch.device) -> torch.Tensor:
    return torch.zeros(words, dtype=torch.int32, device=device)


def zeroed_scratch(words: int, device: torch.device) -> torch.Tensor:
    """Launches on one device share these buffers, so they must run one after another."""
    return _zeros(1 << max(10, (words - 1).bit_length()), device)
