"""Tells vLLM's classes apart by their exact names, since a subclass may load or compute something else."""

from typing import Any

from muse_kernels.servers.modules import dotted_name


def class_name(instance: Any) -> str:
    """The dotted name under `vllm`, as `RELIES_ON` has it."""
    return dotted_name(instance).removeprefix("vllm.")
