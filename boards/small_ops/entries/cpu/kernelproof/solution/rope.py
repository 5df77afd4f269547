"""Neighbouring channels are a complex number, turned in place. `cos` and `sin` are vectorised, and `polar` is not."""

import torch

FREQUENCIES = 10_000.0 ** -(torch.arange(0, 64, 2) / 64)


def _turn(x: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    channels = x.to(torch.float32, memory_format=torch.contiguous_format)
    channels.view(torch.complex64).mul_(turns)
    return channels.bfloat16()


def rope(q: torch.Tensor, k: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, ...]:
    angles = positions[:, :, None, None] * FREQUENCIES
    turns = torch.complex(angles.cos(), angles.sin())
    return _turn(q, turns), _turn(k, turns)
