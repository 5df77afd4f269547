"""Probes ask a submission related questions and compare its answers, which finds what a tolerance would miss."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelproof.plugin.checks import measured, row_errors
from kernelproof.plugin.problem import Ask, Check, Draws, Trial


def after_a_right_answer(trial: Trial, ask: Ask, follow_up: Callable[[Any], Check]) -> list[Check]:
    """`follow_up` gets the first answer once that has passed the board's own checks."""
    after, output = ask(trial.data)
    checks = trial.check(after, output)
    return [*checks, follow_up(output)] if all(check.holds for check in checks) else checks


def derangement(count: int, draws: Draws) -> torch.Tensor:
    """A random order in which nothing keeps its place."""
    cycle = draws.permutation(count)
    return torch.empty_like(cycle).scatter_(0, cycle, cycle.roll(1))


def row_order(names: Sequence[str], tolerance: float, trial: Trial, draws: Draws, ask: Ask) -> list[Check]:
    """Reordering the rows of those inputs reorders the output's, and changes them no more than rounding does."""
    order = derangement(len(trial.data[names[0]]), draws)

    def reordered(output: torch.Tensor) -> Check:
        _, other = ask(trial.data | {name: trial.data[name][order] for name in names})
        return measured("change when the rows are reordered", row_errors(other, output[order]).max(), tolerance)

    return after_a_right_answer(trial, ask, reordered)


def single_weights(trial: Trial, draws: Draws, ask: Ask) -> list[Check]:
    """Each token reads one column of the gate and of the up projection, so that no error in them averages out."""
    x = trial.data["hidden_states"]
    x.zero_().scatter_(1, draws.integers(0, x.shape[1], len(x), 1), 64.0)
    return trial.check(*ask(trial.data))
