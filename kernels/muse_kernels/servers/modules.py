"""Finds a server's modules, and keeps what is ours beside them."""

from typing import Any

import torch

# In a module's own dictionary, so that the server does not take our tensors for its buffers.
ATTRIBUTE = "_muse_kernels"


def modules_named(model: torch.nn.Module, class_name: str) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__ == class_name]


def dotted_name(instance: Any) -> str:
    """Returns its class's full name. A subclass or a namesake, which may compute something else, has another."""
    return f"{type(instance).__module__}.{type(instance).__name__}"


def ours_in(module: Any) -> Any:
    return vars(module).get(ATTRIBUTE)


def keep_in(module: Any, value: Any) -> None:
    vars(module)[ATTRIBUTE] = value
