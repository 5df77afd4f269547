"""The protocol through which the judge sees a board. Only the judge's own processes import a problem."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

import torch

from kernelproof.plugin.board import Case, Work
from kernelproof.plugin.checks import compare, compare_elementwise, compare_exactly, compare_several
from kernelproof.records.base import Baseline, Check
from kernelproof.records.origin import Origin

__all__ = [
    "Ask",
    "Baseline",
    "Check",
    "Data",
    "Draws",
    "NotInstalled",
    "OtherVersion",
    "Probe",
    "Problem",
    "Rival",
    "Setting",
    "Trial",
    "Weights",
    "compare",
    "compare_elementwise",
    "compare_exactly",
    "compare_several",
]

Data = dict[str, Any]
Weights = dict[str, torch.Tensor]


class NotInstalled(Exception):
    """A baseline or a peer is missing. The message says how to get it."""


class OtherVersion(NotInstalled):
    """It is there, but in a version whose times would not compare."""


@dataclass(frozen=True)
class Setting:
    device: torch.device
    seed: int
    quick: bool = False
    rehearsal: bool = False  # nothing is timed, so the problem need not be calibrated
    origin: Origin | None = None  # of a board that is not installed
    folder: Path | None = None  # in which its files lie

    @property
    def scaled_down(self) -> bool:
        return self.device.type == "cpu"


@dataclass(frozen=True)
class Trial:
    """One draw of inputs. Implementations get copies of `data`; the reference alone reads this one."""

    data: Any  # tensors and plain values, in any nest of dicts, lists and tuples
    work: Work
    # Of an implementation's copy after the call, and what it returned. Work out what is expected only in here, so
    # that it does not exist until the submission has answered.
    check: Callable[[Data, Any], list[Check]]
    # By an input's key in `data`, where it may change: True, a mask, or for a nested input a mask for each tensor.
    writable: Mapping[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Rival:
    """Somebody else's implementation: the baseline or a peer."""

    about: Baseline
    call: Callable[[Data], Any]


class Draws:
    """FP32 random tensors from one seeded generator."""

    def __init__(self, seed: int, device: torch.device | str) -> None:
        self.device = torch.device(device)
        self.generator = torch.Generator(self.device).manual_seed(seed)

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device)

    def uniform(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=self.generator, device=self.device, dtype=dtype)

    def permutation(self, count: int) -> torch.Tensor:
        return torch.randperm(count, generator=self.generator, device=self.device)


Ask = Callable[[Data], tuple[Data, Any]]  # runs the submission, and gives the two arguments of `Trial.check`
Probe = Callable[[Trial, Draws, Ask], list[Check]]  # may change the trial's data in place


class Problem(Protocol):
    weights: Weights | None  # for `prepare`, if the board has one
    helpers: Mapping[str, ModuleType]  # modules that the challenge lets a submission import
    setup: dict[str, Any]  # what was chosen for this run, for the record
    probes: Mapping[str, Probe]

    def __init__(self, setting: Setting) -> None: ...

    def draw(self, case: Case, seed: int) -> Trial: ...

    def baseline(self) -> Rival: ...

    def peer(self) -> Rival | None: ...
