"""Compares an output with the reference's under a format's tolerance, a piece at a time, since both may be huge."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelproof.errors import InputError
from kernelproof.formats.loaders.tolerance import LARGEST_ERROR, WORST_ELEMENT, WRONG_SHARE, Tolerance
from kernelproof.plugin.checks import failed, form_fault
from kernelproof.plugin.problem import Check

PIECE = 1 << 25  # elements
LARGEST_RECORDED = 1e30  # an error where none is allowed is an infinite multiple, which JSON lacks
SPECIAL = {"nan": torch.isnan, "inf": torch.isposinf, "-inf": torch.isneginf}
Leaves = dict[str, Any]  # by their names in messages


def leaves_of(value: Any, name: str = "output") -> Leaves:
    """A tuple and a list are alike, and a Python number is a tensor."""
    if isinstance(value, dict | tuple | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {path: leaf for key, item in items for path, leaf in leaves_of(item, f"{name}[{key!r}]").items()}
    if isinstance(value, bool | int | float):
        return {name: torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)}
    return {name: value}


def pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Splits it into flat, real pieces in FP32 or FP64."""
    tensor = tensor.detach()
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
    is_narrow = flat.is_floating_point() and flat.itemsize <= 4
    for start in range(0, len(flat), PIECE):
        yield flat[start : start + PIECE].to(torch.float32 if is_narrow else torch.float64)


def is_finite(leaves: Leaves) -> bool:
    tensors = (leaf for leaf in leaves.values() if isinstance(leaf, torch.Tensor))
    return all(bool(piece.isfinite().all()) for tensor in tensors for piece in pieces(tensor))


def form_faults(found: Leaves, expected: Leaves) -> list[Check]:
    if found.keys() != expected.keys():
        return [failed(f"it gave {', '.join(found) or 'nothing'}, where the reference gives {', '.join(expected)}")]
    for name, due in expected.items():
        if isinstance(due, torch.Tensor):
            if fault := form_fault(name, found[name], due.shape, due.dtype, due.device):
                return fault
        elif type(found[name]) is not type(due) or found[name] != due:
            return [failed(f"{name} is not {due!r}")]
    return []


def _special_fault(name: str, found: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> str | None:
    for kind, is_of_the_kind in SPECIAL.items():
        places = is_of_the_kind(expected)
        if kind not in tolerance.non_finite and places.any():
            raise InputError(f"the reference's {name} has {kind}, which the problem's format never accepts")
        if not torch.equal(is_of_the_kind(found), places):
            return f"{name} has NaN or infinite values where the reference has none, or lacks the reference's"
    return None


def _errors(name: str, found: torch.Tensor, expected: torch.Tensor, tolerance: Tolerance) -> dict[str, float] | str:
    """Gives one output's error for each check, or else the reason why it fails outright."""
    is_exact = not (tolerance.atol or tolerance.rtol or expected.is_floating_point() or expected.is_complex())
    if is_exact and tolerance.matched_share == 1 and not torch.equal(found, expected):  # FP64 would round large ones
        return f"{name} must be exact, and {int((found != expected).sum()):,} of its {found.numel():,} elements differ"
    worst = largest = 0.0
    wrong = counted = 0
    for found_piece, due in zip(pieces(found), pieces(expected), strict=True):
        if not (found_piece.isfinite() & due.isfinite()).all():
            if fault := _special_fault(name, found_piece, due, tolerance):
                return fault
            found_piece, due = found_piece[due.isfinite()], due[due.isfinite()]
            if not len(due):
                continue
        differences, relative = (found_piece - due).abs_(), due.abs().mul_(tolerance.rtol)
        allowed = relative.add_(tolerance.atol) if tolerance.adds_them else relative.clamp_min_(tolerance.atol)
        counted += len(due)
        if tolerance.matched_share == 1:
            worst = max(worst, float((differences / allowed).nan_to_num_(nan=0).max()))  # 0 / 0 is a match
        else:
            wrong += int((differences > allowed).sum())
        if tolerance.error_cap is not None:
            largest = max(largest, float(differences.max()))
    if tolerance.refuses_zeros and not any(map(torch.any, pieces(found))) and any(map(torch.any, pieces(expected))):
        return f"{name} is all zeros"
    return {WORST_ELEMENT: worst, WRONG_SHARE: wrong / max(counted, 1), LARGEST_ERROR: largest}


def compare(found: Leaves, expected: Leaves, tolerance_of: Callable[[torch.dtype], Tolerance]) -> list[Check]:
    """Each check has the largest error of any output."""
    if faults := form_faults(found, expected):
        return faults
    largest: dict[str, float] = {}
    bounds: dict[str, float] = {}
    for name, due in expected.items():
        if not isinstance(due, torch.Tensor):
            continue
        tolerance = tolerance_of(due.dtype)
        errors = _errors(name, found[name], due, tolerance)
        if isinstance(errors, str):
            return [failed(errors)]
        bounds |= tolerance.bounds
        for check in tolerance.bounds:
            largest[check] = max(largest.get(check, 0), min(errors[check], LARGEST_RECORDED))
    if not bounds:
        raise InputError("the reference returns no tensor or number, and writes into none of its inputs")
    return [Check(name=check, error=largest[check], bound=bound) for check, bound in bounds.items()]


def distance(first: torch.Tensor, second: torch.Tensor) -> float:
    """The L2 norm of their difference."""
    pairs = zip(pieces(first), pieces(second), strict=True)
    return math.hypot(*(float(torch.linalg.vector_norm(a - b, dtype=torch.float64)) for a, b in pairs))
