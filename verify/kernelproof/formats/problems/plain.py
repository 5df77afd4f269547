"""The problem of a file with `get_inputs` and `reference`."""

import ast
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path

from kernelproof.errors import InputError
from kernelproof.formats.loaders.python_file import PLAIN_SETTINGS, PLAIN_TOLERANCES, plain_settings
from kernelproof.formats.loaders.tolerance import Tolerance
from kernelproof.formats.problems.comparison import Leaves, leaves_of
from kernelproof.formats.problems.execution import drawn_on, load_module
from kernelproof.formats.problems.reference_problem import ReferenceProblem
from kernelproof.plugin.board import Case
from kernelproof.plugin.problem import Data, Setting


def _require_all_settings_read(names: dict[str, Any], settings: dict[str, Any]) -> None:
    """A tolerance that the file sets in any other way would give way to a looser default unseen."""
    for name in PLAIN_SETTINGS:
        if name in names and (name not in settings or names[name] != settings[name]):
            raise InputError(f"the problem's {name} must be assigned a literal at the top level of its own file")
        if name not in names and isinstance(names.get(name.lower()), int | float):
            raise InputError(f"the problem sets `{name.lower()}`, but the judge reads only {name}; set that too")


class PlainProblem(ReferenceProblem):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        source = self.origin.files[self.origin.entry]
        self.module = load_module(setting, self.origin.entry, source, self.origin.sizes)
        self.reference, self.settings = self.module.reference, plain_settings(ast.parse(source), Path())
        _require_all_settings_read(vars(self.module), self.settings)

    def inputs(self, case: Case, seed: int) -> list[Any]:
        return drawn_on(self.device, self.module.get_inputs)

    def tolerance(self, case: Case, dtype: torch.dtype) -> Tolerance:
        if not (dtype.is_floating_point or dtype.is_complex):
            return Tolerance(atol=0, rtol=0)
        default = PLAIN_TOLERANCES[dtype.to_real().itemsize]
        atol, rtol = (self.settings.get(name, default) for name in ("ATOL", "RTOL"))
        return Tolerance(atol, rtol, non_finite=("nan", "inf", "-inf"))

    def answer(self, case: Case, after: Data, output: Any) -> Leaves:
        """What the reference writes into its inputs is a part of its answer."""
        leaves = leaves_of(output)
        if (habits := self.habits(case)).writes:
            inputs = zip(tree_leaves_with_path(after["inputs"]), tree_leaves(habits.written), strict=True)
            leaves |= {f"inputs{keystr(path)}": leaf for (path, leaf), is_written in inputs if is_written}
        return leaves
