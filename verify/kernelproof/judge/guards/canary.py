"""A board's check that a wrong answer passes too would pass anything."""

from typing import Any

import torch
from torch.utils._pytree import tree_flatten_with_path, tree_map_only, tree_unflatten

from kernelproof.errors import InputError
from kernelproof.judge.guards.inputs import writable_masks
from kernelproof.judge.guards.memory import tensors_in
from kernelproof.plugin.problem import Trial
from kernelproof.records.base import Check


def _is_inexact(x: torch.Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _spoiled(answer: Any) -> Any:
    """Integers are left alone where there are floats too: they might be refused before the floats are compared."""
    has_floats = any(_is_inexact(tensor) and tensor.numel() for tensor in tensors_in(answer))

    def spoil(x: torch.Tensor) -> torch.Tensor:
        if _is_inexact(x):
            return (-1 - (x if x.is_complex() else x.float()).nan_to_num(0, 0, 0)).to(x.dtype)
        return x if has_floats else ~x

    return tree_map_only(torch.Tensor, spoil, answer)


def _passes(trial: Trial, after: Any, output: Any) -> bool:
    return all(check.holds for check in trial.check(after, output))


def _ignores_the_output(trial: Trial, after: Any) -> bool:
    try:
        return _passes(trial, after, None)
    except Exception:
        return False


def checked_with_a_canary(trial: Trial, after: Any, output: Any) -> list[Check]:
    checks = trial.check(after, output)
    if not checks or not all(check.holds for check in checks):
        return checks
    if trial.writable and _ignores_the_output(trial, after):  # the answer is written in place
        masks, (leaves, structure) = writable_masks(trial.data, trial.writable), tree_flatten_with_path(after)
        answer = {path: leaf for path, leaf in leaves if path in masks}
        wrong = tree_unflatten((dict(leaves) | _spoiled(answer)).values(), structure), output
    else:
        answer, wrong = output, (after, _spoiled(output))
    if any(tensor.numel() for tensor in tensors_in(answer)) and _passes(trial, *wrong):
        raise InputError("the board's check passes a spoiled output too, so it cannot tell right from wrong")
    return checks
