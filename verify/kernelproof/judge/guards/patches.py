"""Finds patches to the code that checks and times, and keeps a submission's torch settings from that code."""

import builtins
import contextlib
import functools
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from kernelproof.judge.guards.conduct import is_within
from kernelproof.judge.guards.violation import Violation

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
    def __init__(self, packages: Sequence[str]) -> None:
        """Of everything in those packages, constants included, and of the library functions that they rely on."""
        modules = [module for name, module in list(sys.modules.items()) if is_within(name, packages)]
        modules.append(sys.modules["__main__"])
        classes = [v for m in modules for v in vars(m).values() if isinstance(v, type) and v.__module__ == m.__name__]
        self.watched: list[tuple[Any, dict[str, Any]]] = []
        for owner in (*modules, *classes, *LIBRARIES):
            has_constants = isinstance(owner, ModuleType) and owner in modules
            bindings = {n: v for n, v in _bindings(owner).items() if _is_code(v) or (has_constants and n.isupper())}
            self.watched.append((owner, bindings))
        functions = {v for _, bindings in self.watched for v in bindings.values() if isinstance(v, FunctionType)}
        self.bodies = [(function, function.__code__, function.__defaults__) for function in functions]

    def require_unchanged(self) -> None:
        for owner, before in self.watched:
            now = _bindings(owner)
            for name, old in before.items():
                if (new := now.get(name)) is not old and not _is_torchs_own_wrapper(new, old):
                    raise Violation("patches", f"it replaced {owner.__name__}.{name}")
        for function, code, defaults in self.bodies:
            if function.__code__ is not code or function.__defaults__ is not defaults:
                raise Violation("patches", f"it rewrote {function.__qualname__}")
        if torch._C._len_torch_dispatch_stack():
            raise Violation("patches", "it left a dispatch mode on")


def _precision() -> tuple[str | None, str]:
    """Torch has two settings for TF32, and refuses to read the older one once only the newer has been set."""
    newer = torch.backends.cuda.matmul.fp32_precision
    try:
        return torch.get_float32_matmul_precision(), newer
    except RuntimeError:
        return None, newer


def _set_precision(precision: tuple[str | None, str]) -> None:
    torch.set_float32_matmul_precision(precision[0] or "highest")
    torch.backends.cuda.matmul.fp32_precision = precision[1]


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _set_function_modes(modes: list[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def _attribute(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [  # how to read each, and how to set it
    (torch.overrides._get_current_function_mode_stack, _set_function_modes),  # the default device is one
    (_precision, _set_precision),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (_determinism, lambda setting: torch.use_deterministic_algorithms(setting[0], warn_only=setting[1])),
    (functools.partial(torch.is_autocast_enabled, "cuda"), functools.partial(torch.set_autocast_enabled, "cuda")),
    (torch._C._get_blas_preferred_backend, torch._C._set_blas_preferred_backend),
    _attribute(torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    _attribute(torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    _attribute(torch.backends.cudnn, "enabled"),
]


class OwnSettings:
    """A submission may set torch's global flags. They then hold while its code runs, and only then."""

    def __init__(self) -> None:
        self.waiting = [read() for read, _ in SETTINGS]

    def _swap(self) -> None:
        current = [read() for read, _ in SETTINGS]
        for (_, write), old, new in zip(SETTINGS, current, self.waiting, strict=True):
            if new != old:
                write(new)
        self.waiting = current

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()
