"""Inputs that are not centred and of unit size, on which a shortcut through the maths goes wrong."""

from collections.abc import Callable

import torch

from kernelproof.errors import InputError
from kernelproof.judge.guards.memory import tensors_in
from kernelproof.plugin.board import Case, Variation
from kernelproof.plugin.problem import Trial

SHIFT = 3  # times the input's root mean square
SCALE_UP = 32  # so that the exponential of a large value overflows FP32
SCALE_DOWN = 256  # so that a mean square comes near a norm's epsilon

CHANGES: dict[Variation, Callable[[torch.Tensor], torch.Tensor]] = {
    "shifted": lambda x: x + SHIFT * x.nan_to_num(0, 0, 0).square().mean().sqrt(),
    "scaled up": lambda x: x * SCALE_UP,
    "scaled down": lambda x: x / SCALE_DOWN,
    "positive": torch.abs,
    "negative": lambda x: -x.abs(),
}


def vary(trial: Trial, case: Case) -> None:
    """In place, which the trial's check sees because it works out the reference only when it is called."""
    for key in case.varied_inputs:
        try:
            tensors = [tensor for tensor in tensors_in(trial.data[key]) if tensor.is_floating_point()]
        except (KeyError, IndexError, TypeError):
            tensors = []
        if not tensors:
            raise InputError(f'the board varies `{key}` in its case "{case.name}", which has no such floating input')
        for tensor in tensors:
            wide = tensor if tensor.dtype == torch.float64 else tensor.float()
            changed, largest = CHANGES[case.probe](wide), torch.finfo(tensor.dtype).max  # type: ignore[index]
            tensor.copy_(changed.clamp(-largest, largest).where(wide.isfinite(), wide))
