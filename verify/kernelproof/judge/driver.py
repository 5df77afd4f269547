"""Calls into CUDA's driver, on the current context."""

import functools
from typing import Any


@functools.cache
def bindings() -> Any:
    from cuda.bindings import driver  # here, because a machine with no GPU may have no build of it

    return driver


def checked(name: str, status: Any, *results: Any) -> Any:
    """Gives the call's result, if it has one."""
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise MemoryError(f"{name} found the GPU out of memory")
    if status:
        raise RuntimeError(f"{name} failed with {status.name}")
    return results[0] if results else None


def call(name: str, *arguments: object) -> Any:
    return checked(name, *getattr(bindings(), name)(*arguments))


def function_attribute(name: str) -> Any:
    return getattr(bindings().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")


def launch_attribute(name: str) -> Any:
    return getattr(bindings().CUkernelNodeAttrID, f"CU_LAUNCH_ATTRIBUTE_{name}")
