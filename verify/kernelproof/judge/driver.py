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


def listed(name: str, owner: Any) -> list[list[Any]]:
    """For a function that counts its items when it is given no room, and else fills one list or several."""
    status, *lists, count = getattr(bindings(), name)(owner)
    if count:
        status, *lists, _ = getattr(bindings(), name)(owner, count)
    checked(name, status)
    return lists


def with_edge_data(name: str) -> str:
    """The bindings for CUDA 12 have two forms of such a function, and those for CUDA 13 only the second."""
    return f"{name}_v2" if hasattr(bindings(), f"{name}_v2") else name


def function_attribute(name: str) -> Any:
    return getattr(bindings().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")


def launch_attribute(name: str) -> Any:
    return getattr(bindings().CUkernelNodeAttrID, f"CU_LAUNCH_ATTRIBUTE_{name}")
