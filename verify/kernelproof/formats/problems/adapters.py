"""Gives a solution of another tool's the judge's entry points. The baseline is called through the same code.

A call's `data` has the `inputs`, and a `seed` where the reference draws random numbers. These functions run in a
submission's process, and import nothing of a problem's.
"""

import inspect
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_map

from kernelproof.plugin.problem import Data

Function = Callable[..., Any]


def _contiguous(value: Any) -> Any:
    return value.contiguous() if type(value) is torch.Tensor and value.layout == torch.strided else value


def _seed_generators(seed: int) -> None:
    """This is timed. `torch.manual_seed` would also format the stack, which takes longer in a solution's process."""
    for generator in (torch.default_generator, *torch.cuda.default_generators):
        generator.manual_seed(seed)


def call(function: Function, data: Data, *buffers: torch.Tensor) -> Any:
    """The formats allow an output of any strides, and the protocol does not, so each side pays for its own copy."""
    if data["seed"] is not None:
        _seed_generators(data["seed"])
    output = function(*data["inputs"], *buffers)
    if buffers:
        return buffers
    return _contiguous(output) if type(output) is torch.Tensor else tree_map(_contiguous, output)


def call_model(model: Function, data: Data) -> Any:
    with torch.no_grad():
        return call(model, data)


def build_model(model_class: Function, weights: dict[str, Any]) -> Any:
    """As KernelBench does: on the CPU and after one seed, so layers made in the same order get the same weights."""
    with torch.no_grad():
        torch.manual_seed(weights["seed"])
        return model_class(*weights["arguments"]).to(device=weights["device"], dtype=torch.float32)


def plain(solution: ModuleType) -> SimpleNamespace:
    function = solution.kernel_fn
    return SimpleNamespace(kernel_fn=lambda data: call(function, data))


def gpu_mode(solution: ModuleType) -> SimpleNamespace:
    function = solution.custom_kernel
    return SimpleNamespace(kernel_fn=lambda data: call(function, data))


def kernelbench(solution: ModuleType) -> SimpleNamespace:
    def prepare(weights: dict[str, Any]) -> Any:
        # KernelBench runs a solution among the problem's globals, and some constructors read a size from there.
        for name, value in weights["constants"].items():
            vars(solution).setdefault(name, value)
        vars(solution).update(weights["sizes"])
        return build_model(solution.ModelNew, weights)

    return SimpleNamespace(prepare=prepare, kernel_fn=lambda data, model: call_model(model, data))


def _required_arguments(function: Function) -> int:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a compiled extension's function
        return 0
    positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    return sum(parameter.kind in positional and parameter.default is parameter.empty for parameter in parameters)


def definition(solution: ModuleType) -> SimpleNamespace:
    """A `run` that needs more arguments than there are inputs writes its outputs into them."""
    function, required = solution.run, _required_arguments(solution.run)

    def kernel_fn(data: Data) -> Any:
        return call(function, data, *data["outputs"]) if required > len(data["inputs"]) else call(function, data)

    return SimpleNamespace(kernel_fn=kernel_fn)
