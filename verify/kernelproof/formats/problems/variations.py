"""Shifted and scaled inputs, for a problem whose author has not said which inputs it takes or how closely."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kernelproof.formats.problems.comparison import Leaves, distance, form_faults, is_finite, pieces
from kernelproof.judge.worker.variations import CHANGES
from kernelproof.plugin.board import Variation
from kernelproof.plugin.problem import Draws

# By how many of its last places an input is moved, for each size of type. That is about 0.01% in FP32 and 2% in BF16.
NUDGES = {2: 2, 4: 1024, 8: 1024}


def can_vary(tensor: torch.Tensor) -> bool:
    """Whole numbers are masks, labels or indices, and an 8-bit float comes with a scale of its own."""
    if not tensor.is_floating_point() or tensor.itemsize not in NUDGES:
        return False
    return any(bool((piece.nan_to_num(0, 0, 0).frac() != 0).any()) for piece in pieces(tensor))


def _like(tensor: torch.Tensor, changed: torch.Tensor) -> torch.Tensor:
    """Zeros stay, so that a triangular or padded input is still one, and so does whatever is not finite."""
    largest = torch.finfo(tensor.dtype).max
    return changed.clamp(-largest, largest).to(tensor.dtype).where(tensor.isfinite() & (tensor != 0), tensor)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def varied(inputs: Any, how: Variation) -> Any:
    return tree_map_only(torch.Tensor, lambda x: _like(x, CHANGES[how](_widened(x))) if can_vary(x) else x, inputs)


def nudged(inputs: Any, draws: Draws) -> Any:
    """Each value moved up or down, by a little more than rounding would move it."""

    def nudge(tensor: torch.Tensor) -> torch.Tensor:
        if not can_vary(tensor):
            return tensor
        signs = draws.uniform(*tensor.shape).sub_(0.5).sign_().to(tensor.device)
        step = NUDGES[tensor.itemsize] * torch.finfo(tensor.dtype).eps
        return _like(tensor, torch.addcmul(_widened(tensor), _widened(tensor), signs, value=step))

    return tree_map_only(torch.Tensor, nudge, inputs)


def error_over_sensitivity(found: Leaves, expected: Leaves, of_nudged: Leaves) -> float | None:
    """The worst output's error, as a multiple of how far the nudge and its own rounding move the reference's.

    None if that cannot be measured.
    """
    if form_faults(found, expected) or form_faults(of_nudged, expected):
        return None
    if not (is_finite(found) and is_finite(of_nudged)):
        return None
    ratios = [0.0]
    for name, due in expected.items():
        if isinstance(due, torch.Tensor) and (error := distance(found[name], due)):
            rounding = torch.finfo(due.dtype).eps if due.is_floating_point() else 0
            allowed = distance(of_nudged[name], due) + rounding * distance(due, torch.zeros_like(due))
            if not allowed:
                return None
            ratios.append(error / allowed)
    return max(ratios)
