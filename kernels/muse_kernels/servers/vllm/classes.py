"""Tells vLLM's classes apart by their exact names, since a subclass may load or compute something else."""

from typing import Any


def class_name(instance: Any) -> str:
    """The dotted name under `vllm`, as `RELIES_ON` has it."""
    return f"{type(instance).__module__}.{type(instance).__name__}".removeprefix("vllm.")
