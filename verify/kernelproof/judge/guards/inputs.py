"""An implementation's own copy of a case's inputs, which it may change only where the board says."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import KeyPath, keystr, tree_flatten_with_path, tree_unflatten

from kernelproof.errors import InputError
from kernelproof.judge.guards.memory import GuardBands, bits, span
from kernelproof.judge.guards.violation import Violation
from kernelproof.plugin.problem import Trial


def _top_key(path: KeyPath) -> Any:
    """The key of a dict, the index of a tuple or the field of a named one."""
    return next(getattr(path[0], name) for name in ("key", "idx", "name") if hasattr(path[0], name)) if path else None


def _name(path: KeyPath) -> str:
    return f"`{_top_key(path) if path else 'data'}{keystr(path[1:])}`"


def _leaves(data: Any) -> dict[KeyPath, Any]:
    return dict(tree_flatten_with_path(data)[0])


def _form(leaves: dict[KeyPath, Any]) -> dict[KeyPath, Any]:
    return {path: (x.shape, x.stride(), x.dtype) if isinstance(x, torch.Tensor) else None for path, x in leaves.items()}


def writable_masks(data: Any, writable: Mapping[Any, Any]) -> dict[KeyPath, torch.Tensor]:
    """By the path of each tensor that may change."""
    masks = {}
    for path, leaf in _leaves(data).items():
        if isinstance(leaf, torch.Tensor) and _top_key(path) in writable:
            given = _leaves(writable[_top_key(path)])
            masks[path] = torch.as_tensor(given.get(path[1:], given.get((), False)), device=leaf.device)
    return masks


class Inputs:
    """Its tensors keep their addresses when new values are loaded."""

    def __init__(self, data: Any, bands: GuardBands | None = None) -> None:
        leaves, self.structure = tree_flatten_with_path(data)
        self.bands = bands or GuardBands()
        self.leaves = {
            path: self.bands.copy(x, _name(path)) if isinstance(x, torch.Tensor) else x for path, x in leaves
        }
        self.tensors = {path: x for path, x in self.leaves.items() if isinstance(x, torch.Tensor)}

    @property
    def data(self) -> Any:
        """New objects each time, so that rebinding or resizing one cannot change what is checked."""
        leaves = (x.detach() if path in self.tensors else copy.deepcopy(x) for path, x in self.leaves.items())
        return tree_unflatten(leaves, self.structure)

    def load_scalars(self, data: Any) -> bool:
        """Takes all that is no tensor from `data`, and says whether any of it has changed."""
        leaves = _leaves(data)
        if _form(leaves) != _form(self.leaves):
            raise InputError("the board's inputs for one case have shapes, strides or types that depend on the seed")
        changed = {p: x for p, x in leaves.items() if p not in self.tensors and repr(x) != repr(self.leaves[p])}
        self.leaves |= changed
        return bool(changed)

    def load(self, data: Any) -> None:
        self.load_scalars(data)
        for path, leaf in _leaves(data).items():
            if path in self.tensors:
                span(self.tensors[path]).copy_(span(leaf))

    def require_unchanged(self, data: Any, writable: Mapping[Any, Any]) -> None:
        self.bands.require_untouched()
        leaves, masks = _leaves(data), writable_masks(data, writable)
        for path, tensor in self.tensors.items():
            if path not in masks and not torch.equal(span(tensor), span(leaves[path])):
                raise Violation("inputs unchanged", f"it changed its input {_name(path)}")
            if path in masks and (bits(tensor) != bits(leaves[path])).masked_fill_(masks[path][..., None], False).any():
                raise Violation("inputs unchanged", f"it changed {_name(path)} outside the places that it is to write")

    def checked(self, trial: Trial) -> Any:
        self.require_unchanged(trial.data, trial.writable)
        return self.data
