"""The problem of a SOL-ExecBench or FlashInfer-Bench definition."""

from typing import Any

import torch

from kernelproof.errors import InputError
from kernelproof.formats.loaders.definition import SOL_EXECBENCH, definition_of, stored_name, tolerance_of, workloads_of
from kernelproof.formats.loaders.definition_records import DerivedAxis, ScalarInput, StoredInput, TensorForm, Workload
from kernelproof.formats.loaders.tolerance import Tolerance
from kernelproof.formats.problems.comparison import Leaves
from kernelproof.formats.problems.execution import load_module
from kernelproof.formats.problems.random_inputs import random_tensor, tensor_by_role
from kernelproof.formats.problems.reference_problem import ReferenceProblem
from kernelproof.plugin.board import Case
from kernelproof.plugin.problem import Data, Setting

REFERENCE = "__reference__.py"  # the name under which the definition's Python runs


def _dtype(form: TensorForm) -> torch.dtype:
    return torch.float4_e2m1fn_x2 if form.dtype.startswith("float4") else getattr(torch, form.dtype)


def _shape(form: TensorForm, axes: dict[str, int]) -> tuple[int, ...]:
    return tuple(int(axis) if axis.isdecimal() else axes[axis] for axis in form.shape or ())


class DefinitionProblem(ReferenceProblem):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.definition, self.workloads = definition_of(self.origin), workloads_of(self.origin)
        self.module = load_module(setting, REFERENCE, self.definition.reference, {})
        self.reference = self.module.run

    def _workload(self, case: Case) -> Workload:
        return self.workloads[case.params["workload"]]

    def _axes(self, case: Case) -> dict[str, int]:
        axes = dict(self._workload(case).axes)
        for name, axis in self.definition.axes.items():
            if isinstance(axis, DerivedAxis):  # its expression is the problem's code, as much as the reference is
                axes[name] = int(eval(axis.expression, {"__builtins__": {}}, dict(axes)))
        return axes

    def _stored(self, name: str, given: StoredInput, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        from safetensors import safe_open

        assert self.setting.folder
        with safe_open(self.setting.folder / stored_name(given), "pt") as file:
            tensor = file.get_tensor(given.tensor_key)
        if (tensor.shape, tensor.dtype) != (shape, dtype):
            found, needed = f"{tensor.dtype} {list(tensor.shape)}", f"{dtype} {list(shape)}"
            raise InputError(f"{given.path}: holds {found} for `{name}`, where the problem needs {needed}")
        return tensor.to(self.device, copy=True)

    def _random(self, name: str, form: TensorForm, shape: tuple[int, ...]) -> Any:
        if form.shape is None:
            return random_tensor((), _dtype(form), self.device).item()
        if self.origin.format != SOL_EXECBENCH:
            return random_tensor(shape, _dtype(form), self.device)
        tensor = tensor_by_role(name, form.description or "", shape, _dtype(form), self.device)
        return tensor.softmax(-1) if (self.definition.op_type, name) == ("sampling", "probs") else tensor

    def inputs(self, case: Case, seed: int) -> list[Any]:
        given, axes, custom = self._workload(case).inputs, self._axes(case), {}
        if any(source.type == "custom" for source in given.values()):
            custom = getattr(self.module, str(self.definition.custom_inputs_entrypoint))(
                axes | {name: source.value for name, source in given.items() if isinstance(source, ScalarInput)},
                self.device,
            )
        inputs: list[Any] = []
        for name, form in self.definition.inputs.items():
            source = given.get(name)
            if isinstance(source, ScalarInput):
                inputs.append(source.value)
            elif isinstance(source, StoredInput):
                inputs.append(self._stored(name, source, _shape(form, axes), _dtype(form)))
            elif source and source.type == "custom":
                inputs.append(custom[name].to(self.device) if isinstance(custom[name], torch.Tensor) else custom[name])
            else:
                inputs.append(self._random(name, form, _shape(form, axes)))
        return inputs

    def buffers(self, case: Case) -> dict[str, Any]:
        """They are zeroed, as SOL-ExecBench's are, so a kernel may add into them."""
        axes, forms = self._axes(case), self.definition.outputs.values()
        return {"outputs": [torch.zeros(_shape(form, axes), dtype=_dtype(form), device=self.device) for form in forms]}

    def tolerance(self, case: Case, dtype: torch.dtype) -> Tolerance:
        return tolerance_of(self.origin.format, self.definition, self._workload(case))

    def require_fit_output(self, output: Any) -> None:
        """An output that the reference left out would never be checked."""
        super().require_fit_output(output)
        names = self.definition.outputs.keys()
        if self._by_name(output).keys() != names:
            raise InputError(f"the problem's reference must give the outputs that it defines: {', '.join(names)}")

    def answer(self, case: Case, after: Data, output: Any) -> Leaves:
        return self._by_name(output)

    def _by_name(self, output: Any) -> Leaves:
        """The outputs may come alone, in order or by name, and one that is a number stands for a tensor."""
        forms = self.definition.outputs
        if isinstance(output, dict):
            named = {name: value for name, value in output.items() if name in forms}
        else:
            values = output if isinstance(output, tuple | list) else [output]
            if len(values) != len(forms):
                return {f"{len(values)} outputs": None}
            named = dict(zip(forms, values, strict=True))
        for name, value in named.items():
            if isinstance(value, bool | int | float):
                named[name] = torch.tensor(value, device=self.device).to(_dtype(forms[name]))
        return named
