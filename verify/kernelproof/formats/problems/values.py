"""The kinds of values that the judge can copy to a solution's process, draw afresh for each call and compare."""

from collections.abc import Collection
from numbers import Number
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_leaves_with_path

from kernelproof.errors import InputError

PLAIN = (Number, str, bytes, slice, type(None), torch.dtype, torch.device, torch.Size)


def _unfit_kind(value: Any, shared_modules: Collection[str]) -> str | None:
    if isinstance(value, torch.Tensor):
        return None if value.layout == torch.strided else f"a tensor of the layout {value.layout}"
    if isinstance(value, PLAIN) or type(value).__module__ in shared_modules:
        return None
    return f"of the type {type(value).__name__}"


def require_plain(values: Any, name: str, problem_module: str, shared_modules: Collection[str] = ()) -> None:
    """A solution can import the classes of the `shared_modules`, but not even a named tuple of the problem's own."""
    for path, value in tree_leaves_with_path(values, is_leaf=lambda value: type(value).__module__ == problem_module):
        if kind := _unfit_kind(value, shared_modules):
            raise InputError(
                f"the problem's `{name}{keystr(path)}` is {kind};"
                " use dense tensors, numbers and strings, in tuples, lists and dicts"
            )
