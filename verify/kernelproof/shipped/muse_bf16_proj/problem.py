"""The projection board, as the judge sees it."""

import functools
from typing import Any

from kernelproof.plugin.board import Case
from kernelproof.plugin.problem import Rival, Setting, Trial
from kernelproof.shipped.challenge import sglang_kernels
from kernelproof.shipped.challenge.probes import row_order
from kernelproof.shipped.muse_bf16_proj.baseline import CublasProjections
from kernelproof.shipped.muse_bf16_proj.cases import TOLERANCE, work
from kernelproof.shipped.muse_bf16_proj.inputs import WEIGHT_SEED, make_inputs, make_weights
from kernelproof.shipped.muse_bf16_proj.reference import check, reference


class Projections:
    def __init__(self, setting: Setting) -> None:
        self.device = setting.device
        self.weights = make_weights(self.device, shrink=8 if setting.scaled_down else 1)
        self.helpers: dict[str, Any] = {}
        self.probes = {"row order": functools.partial(row_order, ("x",), TOLERANCE)}
        self.setup = {"weight_seed": WEIGHT_SEED}

    def draw(self, case: Case, seed: int) -> Trial:
        data = make_inputs(self.weights, seed, **case.params)
        expected = functools.cache(lambda: reference(data, self.weights))
        needed = work(case.params["layer"], case.params["m"])
        return Trial(data, needed, lambda _, output: check(data, expected(), output))

    def baseline(self) -> Rival:
        return Rival(sglang_kernels.require(self.device), CublasProjections(self.weights))

    def peer(self) -> None:
        return None
