"""Correctness cases and probes. The submission answers first, before the baseline or the reference has run."""

import dataclasses
from typing import Any

from kernelproof.boards.board import Case
from kernelproof.boards.problem import Data, Draws, Problem
from kernelproof.judge.guards.canary import checked_with_a_canary
from kernelproof.judge.guards.inputs import Inputs
from kernelproof.judge.messages import derive_seed
from kernelproof.judge.plan import REUSED_BUFFERS
from kernelproof.judge.protocols.timer import Call
from kernelproof.judge.worker.contestant import Contestant
from kernelproof.records.base import Check
from kernelproof.records.run import Test

REUSES = 2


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
        anywhere = dict.fromkeys(trial.writable, True)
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
        checks = checked_with_a_canary(trial, *contestant.answer(trial))
        if baseline:
            data = Inputs(trial.data).data
            baseline_checks = trial.check(data, baseline(data))
    return Test(name=case.name, case=case.identity | {"seed": seed}, checks=checks, baseline_checks=baseline_checks)
