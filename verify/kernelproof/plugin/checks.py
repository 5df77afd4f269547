"""The error measures that the boards share."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from kernelproof.plugin.board import ROW_ALLOWANCE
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


def _widened(x: torch.Tensor) -> torch.Tensor:
    """In FP32, unless that would lose something."""
    if x.is_complex():
        return x.to(torch.promote_types(x.dtype, torch.complex64))
    return x.float() if x.is_floating_point() and x.dtype != torch.float64 else x.double()


def _finite_part(x: torch.Tensor) -> torch.Tensor:
    return _widened(x).nan_to_num(0, 0, 0)


def _most(errors: torch.Tensor) -> float:
    return float(errors.max()) if errors.numel() else 0


def _value_fault(name: str, found: Any, expected: torch.Tensor) -> list[Check]:
    """Its form must be the expected one, and so must whatever is not finite in either, such as a mask's -inf."""
    if fault := form_fault(name, found, expected.shape, expected.dtype, expected.device):
        return fault
    found, expected = (
        torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in map(_widened, (found, expected))
    )
    is_finite = expected.isfinite()
    if (is_finite & ~found.isfinite()).any():
        return [failed(f"{name} has NaN or infinite values")]
    if not (is_finite | (found == expected) | (found.isnan() & expected.isnan())).all():
        return [failed(f"{name} differs where an infinite value or NaN is expected")]
    return []


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    found, expected = _widened(found), _widened(expected)
    return float((found - expected).norm() / expected.norm().clamp_min(1e-12))


def row_errors(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Relative, along the last axis. A row that is expected to be nearly zero is held to a tenth of the usual norm."""
    found, expected = _widened(found), _widened(expected)
    norms = expected.norm(dim=-1)
    return (found - expected).norm(dim=-1) / norms.maximum(0.1 * norms.mean()).clamp_min(1e-12)


def compare(name: str, found: Any, expected: torch.Tensor, tolerance: float) -> list[Check]:
    """The relative L2 error of the whole tensor, and that of its worst row along the last axis."""
    if fault := _value_fault(name, found, expected):
        return fault
    found, expected = _finite_part(found), _finite_part(expected)
    return [
        measured(f"{name} error", relative_error(found, expected), tolerance),
        measured(f"{name} worst row error", _most(row_errors(found, expected)), ROW_ALLOWANCE * tolerance),
    ]


def compare_elementwise(name: str, found: Any, expected: torch.Tensor, atol: float, rtol: float) -> list[Check]:
    """As `torch.allclose`. The error is the worst element's, as a multiple of `atol + rtol * |expected|`."""
    if fault := _value_fault(name, found, expected):
        return fault
    found, expected = _finite_part(found), _finite_part(expected)
    differences, allowed = (found - expected).abs().double(), atol + rtol * expected.abs().double()
    return [measured(f"{name} worst element", _most(differences / allowed.clamp_min(1e-300)), 1)]


def compare_exactly(name: str, found: Any, expected: torch.Tensor) -> list[Check]:
    """For integers, which FP32 would round."""
    fault = form_fault(name, found, expected.shape, expected.dtype, expected.device)
    return fault or [measured(f"{name} wrong elements", (found != expected).sum(), 0)]


def compare_several(found: Any, expected: Mapping[str, torch.Tensor], tolerance: float) -> list[Check]:
    """A tuple or list of outputs, in the order of `expected`. Integers and booleans must be exact."""
    if not isinstance(found, tuple | list) or len(found) != len(expected):
        return [failed(f"the output must be a tuple of {', '.join(expected)}")]
    checks = []
    for own, (name, due) in zip(found, expected.items(), strict=True):
        is_inexact = due.is_floating_point() or due.is_complex()
        checks += compare(name, own, due, tolerance) if is_inexact else compare_exactly(name, own, due)
    return checks
