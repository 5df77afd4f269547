"""What the survey's worker needs of an operator."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from kernelproof.judge.audits.survey.subjects import Load, Subject
from kernelproof.plugin.board import Work
from kernelproof.plugin.checks import compare, failed, form_fault
from kernelproof.records.base import Check

Call = Callable[[], Any]
SAMPLED_ROWS = 16


@dataclass(frozen=True)
class Comparison:
    """One case's inputs, which every side shares. Each side is a function that prepares it and gives its call."""

    work: Work
    ours: Callable[[], Call]
    peers: dict[str, Callable[[], Call]]  # those that can do this case; one that is missing raises `NotInstalled`
    check: Callable[[Any], list[Check]]
    reset: Callable[[], Any] = lambda: None  # wipes what a call stores, so that no side passes on another's work


class Operator(Protocol):
    def __init__(self, subject: Subject, device: torch.device, seed: int) -> None: ...

    def draw(self, load: Load, seed: int) -> Comparison: ...


def sampled_rows(count: int, device: torch.device) -> torch.Tensor:
    """Spread from the first to the last."""
    return torch.linspace(0, count - 1, min(count, SAMPLED_ROWS), device=device).round().long()


def compare_rows(found: Any, count: int, expected: torch.Tensor, tolerance: float) -> list[Check]:
    """`expected` has the sampled ones of `count` rows. The others must be finite."""
    if fault := form_fault("output", found, (count, *expected.shape[1:]), expected.dtype, expected.device):
        return fault
    if not found.isfinite().all():
        return [failed("output has NaN or infinite values")]
    return compare("output", found[sampled_rows(count, found.device)], expected, tolerance)
