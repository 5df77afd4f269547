"""The problem of one of GPU MODE's tasks, whose own function checks an output."""

import importlib
import sys
from pathlib import Path
from typing import Any

import torch

from kernelproof.errors import InputError
from kernelproof.formats.loaders.tolerance import OWN_CHECK
from kernelproof.formats.problems.execution import LONGEST_MESSAGE, blaming_the_problem, load_module
from kernelproof.formats.problems.reference_problem import CaseTrial, Habits, ReferenceProblem
from kernelproof.judge.guards.inputs import Inputs
from kernelproof.plugin.board import Case, unknown_work
from kernelproof.plugin.checks import failed
from kernelproof.plugin.problem import Check, Data, Setting

# The tasks' own seeds are below this, and one of them centres its values on the seed.
SEEDS = 2**16


class GpuModeProblem(ReferenceProblem):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        entry = self.origin.entry
        self.module = load_module(setting, entry, self.origin.files[entry], {})
        for name in ("generate_input", "ref_kernel", "check_implementation"):
            if not callable(vars(self.module).get(name)):
                raise InputError(f"the task's {entry} defines no `{name}`")
        self.reference = self.module.ref_kernel
        shared = [Path(name).stem for name in self.origin.files if name.endswith(".py") and name != entry]
        with blaming_the_problem(setting, "its import"):
            for name in shared:
                importlib.import_module(name)
        # Python lists modules in the order in which their imports ended, so each comes after those that it needs.
        self.helpers = {name: module for name, module in list(sys.modules.items()) if name in shared}

    def inputs(self, case: Case, seed: int) -> list[Any]:
        seeding = {"seed": seed % SEEDS} if case.params["takes_a_seed"] else {}
        return [self.module.generate_input(**case.params["arguments"], **seeding)]

    def writable_inputs(self, habits: Habits) -> Any:
        """A task passes its output's buffer among its inputs, and does not say which that is."""
        return True

    def _objection(self, data: Data, output: Any) -> str | None:
        """Newer tasks give whether it passes and a message, and older ones only the message."""
        copy = Inputs(data).data
        if copy["seed"] is not None:
            torch.manual_seed(copy["seed"])
        try:
            verdict = self.module.check_implementation(*copy["inputs"], output)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the reference has run already, so it is the output that it cannot take
            return f"{type(error).__name__}: {error}"
        passes, message = verdict if isinstance(verdict, tuple) else (not verdict, verdict)
        return None if passes else str(message)

    def trial(self, case: Case, data: Data, writable: dict[str, Any]) -> CaseTrial:
        def check(_: Data, output: Any) -> list[Check]:
            with blaming_the_problem(self.setting, "its check"):
                objection = self._objection(data, output)
            if objection is None:
                return [Check(name=OWN_CHECK, error=0, bound=0)]
            return [failed(f"{OWN_CHECK} fails: {' '.join(objection.split())[:LONGEST_MESSAGE]}")]

        return CaseTrial(data, unknown_work(case), check, writable, case=case)
