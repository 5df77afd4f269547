"""Keeps a submission's torch settings from the baseline and the reference."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch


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
    (torch.get_num_threads, torch.set_num_threads),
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
