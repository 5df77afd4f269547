"""Correctness cases and probes. The submission answers first, before the baseline or the reference has run."""

import dataclasses
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kernelproof.boards.board import Case
from kernelproof.boards.problem import Data, Draws, Problem, Trial
from kernelproof.judge.guards.memory import Inputs, tensors_in
from kernelproof.judge.guards.violation import Violation
from kernelproof.judge.messages import derive_seed
from kernelproof.judge.plan import REUSED_BUFFERS
from kernelproof.judge.protocols.graph import Call
from kernelproof.judge.worker.contestant import Contestant
from kernelproof.records.base import Check
from kernelproof.records.run import Test

REUSES = 2


def _spoiled(output: Any) -> Any:
    """Integers are left alone where there are floats too: they might be refused before the floats are compared."""
    has_floats = any(tensor.is_floating_point() for tensor in tensors_in(output))

    def spoil(x: torch.Tensor) -> torch.Tensor:
        return (-1 - x.float()).to(x.dtype) if x.is_floating_point() else x if has_floats else ~x

    return tree_map_only(torch.Tensor, spoil, output)


def _checked(trial: Trial, after: Data, output: Any) -> list[Check]:
    """A check that a wrong output passes too has been got at, however that was done."""
    checks = trial.check(after, output)
    if checks and all(c.holds for c in checks) and all(c.holds for c in trial.check(after, _spoiled(output))):
        raise Violation("canary", "the check no longer refuses a wrong output")
    return checks


def _with_reused_buffers(problem: Problem, case: Case, seed: int, contestant: Contestant) -> list[Check]:
    """New values at the same addresses, as in timing, but with the host's code running each time."""
    inputs = Inputs(problem.draw(case, seed).data)
    for repetition in range(REUSES):
        trial = problem.draw(case, derive_seed(seed, repetition))
        inputs.load(trial.data)
        checks = trial.check(*contestant.answer(trial, inputs))
        if not all(check.holds for check in checks):
            break
    return checks


def _probed(problem: Problem, case: Case, seed: int, contestant: Contestant) -> list[Check]:
    trial = problem.draw(case, seed)

    def ask(data: Data) -> tuple[Data, Any]:
        # A changed question may write elsewhere, and it is the answer that the probe is after.
        anywhere = dict.fromkeys(trial.writable, torch.tensor(True, device=contestant.device))
        return contestant.answer(
            trial if data is trial.data else dataclasses.replace(trial, data=data, writable=anywhere)
        )

    return problem.probes[str(case.probe)](trial, Draws(derive_seed(seed, "probe"), contestant.device), ask)


def run_test(problem: Problem, case: Case, seed: int, contestant: Contestant, baseline: Call | None) -> Test:
    baseline_checks = []
    if case.probe:
        checks = (_with_reused_buffers if case.probe == REUSED_BUFFERS else _probed)(problem, case, seed, contestant)
    else:
        trial = problem.draw(case, seed)
        checks = _checked(trial, *contestant.answer(trial))
        if baseline:
            data = Inputs(trial.data).data
            baseline_checks = trial.check(data, baseline(data))
    return Test(name=case.name, case=case.identity | {"seed": seed}, checks=checks, baseline_checks=baseline_checks)
