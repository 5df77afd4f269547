"""Finds patches to the code that checks and times."""

import builtins
import math
import statistics
import sys
import time
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from kernelproof.judge.guards.violation import Violation
from kernelproof.judge.guards.witness import is_within

LIBRARIES: tuple[Any, ...] = (
    *(builtins, math, statistics, time, torch, torch._C, torch.linalg, F, torch.Tensor, torch.Generator),
    *(torch.cuda, torch.cuda.Event, torch.cuda.Stream, torch.cuda.CUDAGraph, torch.cuda.graph),
)


def _bindings(owner: Any) -> dict[str, Any]:
    """What each name means there. A new name can hide an inherited or a built-in one."""
    bindings: dict[str, Any] = {}
    for scope in reversed(owner.__mro__) if isinstance(owner, type) else (builtins, owner):
        bindings.update(vars(scope))
    return bindings


def _is_code(value: Any) -> bool:
    return callable(value) or hasattr(type(value), "__get__")


def _is_torchs_own_wrapper(new: Any, old: Any) -> bool:
    """Importing `torch.compile`'s machinery wraps a few of torch's functions."""
    while isinstance(new, FunctionType) and new is not old and new.__globals__["__name__"].startswith("torch."):
        new = getattr(new, "__wrapped__", None)
    return new is old


class Snapshot:
    def __init__(self, packages: Sequence[str], shared_packages: Sequence[str]) -> None:
        """Of the code in those packages and in the libraries that they rely on, and of the constants in the first."""
        own = [module for name, module in list(sys.modules.items()) if is_within(name, ("__main__", *packages))]
        modules = own + [module for name, module in list(sys.modules.items()) if is_within(name, shared_packages)]
        modules = [module for module in modules if isinstance(module, ModuleType)]
        classes = [v for m in modules for v in vars(m).values() if isinstance(v, type) and v.__module__ == m.__name__]
        self.watched: list[tuple[Any, dict[str, Any]]] = []
        for owner in (*modules, *classes, *LIBRARIES):
            has_constants = isinstance(owner, ModuleType) and owner in own
            bindings = {n: v for n, v in _bindings(owner).items() if _is_code(v) or (has_constants and n.isupper())}
            if owner is torch:
                bindings.pop("Storage", None)  # which follows the default dtype
            self.watched.append((owner, bindings))
        # A name that is added to a class can take over an attribute of its instances.
        self.class_names = [(cls, set(vars(cls))) for cls in classes if sys.modules[cls.__module__] in own]
        functions = {v for _, bindings in self.watched for v in bindings.values() if isinstance(v, FunctionType)}
        self.bodies = [(function, function.__code__, function.__defaults__) for function in functions]

    def require_unchanged(self) -> None:
        for owner, before in self.watched:
            now = _bindings(owner)
            for name, old in before.items():
                if (new := now.get(name)) is not old and not _is_torchs_own_wrapper(new, old):
                    raise Violation("patches", f"it replaced {owner.__name__}.{name}")
        for cls, names in self.class_names:
            for name in vars(cls).keys() - names:
                if _is_code(vars(cls)[name]):
                    raise Violation("patches", f"it added {cls.__name__}.{name}")
        for function, code, defaults in self.bodies:
            if function.__code__ is not code or function.__defaults__ is not defaults:
                raise Violation("patches", f"it rewrote {function.__qualname__}")
        if torch._C._len_torch_dispatch_stack():
            raise Violation("patches", "it left a dispatch mode on")
