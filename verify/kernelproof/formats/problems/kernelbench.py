"""The problem of a KernelBench file."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kernelproof.formats.loaders.python_file import KERNELBENCH_TOLERANCE
from kernelproof.formats.loaders.sizes import values_of
from kernelproof.formats.loaders.tolerance import Tolerance
from kernelproof.formats.problems import adapters
from kernelproof.formats.problems.execution import arguments_from, blaming_the_problem, drawn_on, load_module, seeded
from kernelproof.formats.problems.reference_problem import ReferenceProblem
from kernelproof.judge.messages import derive_seed
from kernelproof.plugin.board import Case
from kernelproof.plugin.problem import Data, Setting


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) in (tuple, list) else type(value) in (bool, int, float, str)


def _in_fp32(values: list[Any]) -> list[Any]:
    return tree_map_only(torch.Tensor, lambda x: x.float() if x.is_floating_point() else x, values)


class KernelBenchProblem(ReferenceProblem):
    """Its model stays in training mode, as in KernelBench, so a batch norm uses each batch's own statistics."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        entry, sizes, seed = self.origin.entry, self.origin.sizes, derive_seed(setting.seed, "weights")
        self.module = load_module(setting, entry, self.origin.files[entry], sizes)
        public = {name: value for name, value in vars(self.module).items() if not name.startswith("_")}
        with blaming_the_problem(setting, "building its model"):
            with seeded(seed):
                arguments = _in_fp32(arguments_from("get_init_inputs", self.module.get_init_inputs()))
            self.weights = {
                "arguments": tree_map_only(torch.Tensor, lambda x: x.to(self.device), arguments),
                "seed": seed,
                "device": str(self.device),
                "constants": {name: value for name, value in public.items() if _is_constant(value)},
                "sizes": values_of(sizes),
            }
            self.reference = adapters.build_model(self.module.Model, self.weights)

    def inputs(self, case: Case, seed: int) -> list[Any]:
        return _in_fp32(drawn_on(self.device, self.module.get_inputs))

    def call(self, function: adapters.Function, data: Data) -> Any:
        return adapters.call_model(function, data)

    def tolerance(self, case: Case, dtype: torch.dtype) -> Tolerance:
        return KERNELBENCH_TOLERANCE
