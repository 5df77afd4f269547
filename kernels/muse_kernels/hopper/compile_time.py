"""Helpers for what a kernel knows when it is compiled."""

from typing import Any, TypeVar

import triton
import triton.language as tl

Settings = TypeVar("Settings", bound=tuple)


def compile_time(settings: Settings) -> Settings:
    """Makes a NamedTuple's fields reach a kernel as constants. Kernels pass it on, but must not assign it."""
    return type(settings)(
        *(compile_time(field) if hasattr(field, "_fields") else tl.constexpr(field) for field in settings)
    )


def rounded_up(size: int, multiple: int) -> int:
    return triton.cdiv(size, multiple) * multiple


@triton.constexpr_function
def padded(size: int) -> int:
    """Rounds up to a power of two. Importing SGLang replaces Triton's version with one that kernels cannot call."""
    return 1 << max(size - 1, 0).bit_length()


@tl.core.builtin
def indices(count: tl.constexpr, _semantic: Any = None) -> tl.tuple:
    """Stands in for `range` in comprehensions, which Triton unrolls only over tuples."""
    return tl.tuple([tl.constexpr(index) for index in range(count)])
