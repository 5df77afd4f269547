"""A pipeline's problem. Its starter is its reference and its baseline too."""

import abc
from typing import Any

import torch

from kernelproof.plugin.board import Case, Work
from kernelproof.plugin.problem import Baseline, Check, Data, Draws, Rival, Setting, Trial, compare_several
from kernelproof.shipped.pipelines.board import TOLERANCE, Params
from kernelproof.shipped.pipelines.peer import CompiledPeer

INT4_RMS = 4.64  # of codes that are uniform on -8 to 7
ROW_PADDING = 8
GAP = 77  # what lies between a view's elements


def strided(x: torch.Tensor, step: int = 1) -> torch.Tensor:
    """The same values as a view into a larger tensor."""
    width = x.shape[-1] * step
    return x.new_full((*x.shape[:-1], width + ROW_PADDING), GAP)[..., :width:step].copy_(x)


def between(draws: Draws, least: float, most: float, *shape: int) -> torch.Tensor:
    return least + (most - least) * draws.uniform(*shape)


def favouring_the_first(draws: Draws, choices: int, *shape: int) -> torch.Tensor:
    """70% are 0, and the rest uniform over the other choices."""
    return draws.integers(1, choices, *shape) * (draws.uniform(*shape) >= 0.7)


class Pipeline(abc.ABC):
    weights = None
    outputs: tuple[str, ...] = ("output",)  # several come as a tuple
    activations: tuple[str, ...] = ()  # the inputs that have a step of 2 where a case is strided

    def __init__(self, setting: Setting) -> None:
        self.device, self.case_name = setting.device, ""
        self.helpers: dict[str, Any] = {}
        self.probes: dict[str, Any] = {}
        self.setup: dict[str, Any] = {}

    @staticmethod
    @abc.abstractmethod
    def reference(data: Data) -> Any: ...

    @abc.abstractmethod
    def inputs(self, draws: Draws, params: Params) -> Data: ...

    @abc.abstractmethod
    def work(self, data: Data, params: Params) -> Work: ...

    def _as_views(self, data: Data) -> Data:
        return data | {
            name: strided(x, 2 if name in self.activations else 1)
            for name, x in data.items()
            if isinstance(x, torch.Tensor) and x.dim() > 1 and (x.is_floating_point() or x.dtype == torch.uint8)
        }

    def _check(self, case: Case, data: Data, output: Any) -> list[Check]:
        expected = self.reference(data)
        if len(self.outputs) == 1:
            output, expected = (output,), (expected,)
        checks = compare_several(output, dict(zip(self.outputs, expected, strict=True)), TOLERANCE)
        return [check for check in checks if not (case.load and "worst row" in check.name)]

    def draw(self, case: Case, seed: int) -> Trial:
        self.case_name, data = case.name, self.inputs(Draws(seed, self.device), case.params)
        data = self._as_views(data) if case.params.get("strided") else data
        return Trial(data, self.work(data, case.params), lambda _, output: self._check(case, data, output))

    def baseline(self) -> Rival:
        return Rival(Baseline(name="PyTorch", version=torch.__version__), self.reference)

    def peer(self) -> Rival:
        compiled = CompiledPeer(self.reference, self.device)
        # By the case's name, because looking at the shapes would add to its time.
        return Rival(Baseline(name="torch.compile", version=torch.__version__), lambda d: compiled(self.case_name, d))
