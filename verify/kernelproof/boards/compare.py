"""The error measures that the boards share."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from kernelproof.boards.board import ROW_ALLOWANCE
from kernelproof.records.base import Check


def measured(name: str, error: torch.Tensor | float, bound: float) -> Check:
    value = float(error)
    if math.isfinite(value):
        return Check(name=name, error=value, bound=bound)
    return failed(f"{name} is not finite")


def failed(reason: str) -> Check:
    return Check(name=reason, error=None, bound=0)


def form_fault(name: str, found: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> list[Check]:
    """A failed check if `found` is not a plain tensor of this form, else nothing."""
    if type(found) is not torch.Tensor:
        return [failed(f"{name} is a {type(found).__name__}, not a plain torch.Tensor")]
    for quality, has, wanted in (
        ("shape", list(found.shape), list(shape)),
        ("dtype", found.dtype, dtype),
        ("device", found.device, device),
    ):
        if has != wanted:
            return [failed(f"{name} has {quality} {has}, expected {wanted}")]
    return []


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm().clamp_min(1e-12))


def row_errors(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Relative, along the last axis. A row that is expected to be nearly zero is held to a tenth of the usual norm."""
    norms = expected.float().norm(dim=-1)
    return (found.float() - expected.float()).norm(dim=-1) / norms.maximum(0.1 * norms.mean()).clamp_min(1e-12)


def compare(name: str, found: Any, expected: torch.Tensor, tolerance: float) -> list[Check]:
    """The relative L2 error of the whole tensor, and that of its worst row along the last axis."""
    if fault := form_fault(name, found, expected.shape, expected.dtype, expected.device):
        return fault
    found, expected = found.float(), expected.float()
    if not found.isfinite().all():
        return [failed(f"{name} has NaN or infinite values")]
    return [
        measured(f"{name} error", relative_error(found, expected), tolerance),
        measured(f"{name} worst row error", row_errors(found, expected).max(), ROW_ALLOWANCE * tolerance),
    ]


def compare_exactly(name: str, found: Any, expected: torch.Tensor) -> list[Check]:
    """For integers, which FP32 would round."""
    fault = form_fault(name, found, expected.shape, expected.dtype, expected.device)
    return fault or [measured(f"{name} wrong elements", (found != expected).sum(), 0)]


def compare_several(found: Any, expected: Mapping[str, torch.Tensor], tolerance: float) -> list[Check]:
    """A tuple or list of outputs, in the order of `expected`. Those that are not floating-point must be exact."""
    if not isinstance(found, tuple | list) or len(found) != len(expected):
        return [failed(f"the output must be a tuple of {', '.join(expected)}")]
    checks = []
    for own, (name, due) in zip(found, expected.items(), strict=True):
        checks += compare(name, own, due, tolerance) if due.is_floating_point() else compare_exactly(name, own, due)
    return checks
