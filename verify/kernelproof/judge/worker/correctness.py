"""Correctness cases and probes. The submission answers first, before the baseline or the reference has run."""

import dataclasses
from typing import Any

from kernelproof.judge.guards.canary import checked_with_a_canary
from kernelproof.judge.guards.inputs import Inputs
from kernelproof.judge.guards.memory import cloned
from kernelproof.judge.guards.processes import require_no_children
from kernelproof.judge.messages import derive_seed
from kernelproof.judge.plan import REUSED_BUFFERS
from kernelproof.judge.protocols.timer import MOST_REDRAWS, Call, is_the_draws_fault
from kernelproof.judge.runner import startup
from kernelproof.judge.worker.remote import Remote
from kernelproof.judge.worker.variations import vary
from kernelproof.plugin.board import Case
from kernelproof.plugin.problem import Data, Draws, Problem, Trial
from kernelproof.records.base import Check
from kernelproof.records.run import Test

REUSES = 2


def answer(contestant: Remote, trial: Trial) -> tuple[Data, Any]:
    """One call outside a graph. Gives the arguments of `trial.check`, in memory that the submission cannot reach."""
    inputs = contestant.inputs_like(trial.data)
    output = cloned(contestant.output(contestant.ask(startup.answer, inputs.data)))
    return Inputs(inputs.checked(trial)).data, output


def require_no_traces(contestant: Remote) -> None:
    contestant.ask(startup.require_no_traces)
    with contestant.blame():
        require_no_children(contestant.pid)


def _with_reused_buffers(problem: Problem, case: Case, seed: int, contestant: Remote) -> list[Check]:
    """Inputs of the same shapes get the same addresses, as in timing, but here the host's code runs each time."""
    for repetition in range(REUSES):
        trial = problem.draw(case, derive_seed(seed, repetition))
        checks = trial.check(*answer(contestant, trial))
        if not all(check.holds for check in checks):
            break
    return checks


def _with_varied_inputs(problem: Problem, case: Case, seed: int, contestant: Remote) -> list[Check]:
    vary(trial := problem.draw(case, seed), case)
    return trial.check(*answer(contestant, trial))


def _probed(problem: Problem, case: Case, seed: int, contestant: Remote) -> list[Check]:
    trial = problem.draw(case, seed)

    def ask(data: Data) -> tuple[Data, Any]:
        # A changed question may write elsewhere, and it is the answer that the probe is after.
        anywhere = dict.fromkeys(trial.writable, True)
        return answer(
            contestant, trial if data is trial.data else dataclasses.replace(trial, data=data, writable=anywhere)
        )

    return problem.probes[str(case.probe)](trial, Draws(derive_seed(seed, "probe"), contestant.device), ask)


def _checks_of_one_draw(trial: Trial, contestant: Remote, baseline: Call | None) -> tuple[list[Check], list[Check]]:
    checks = checked_with_a_canary(trial, *answer(contestant, trial))
    if not baseline:
        return checks, []
    data = Inputs(trial.data).data
    return checks, trial.check(data, baseline(data))


def run_test(problem: Problem, case: Case, seed: int, contestant: Remote, baseline: Call | None) -> Test:
    name, identity = case.name, case.identity | {"seed": seed}
    if case.probe:
        probe = _with_varied_inputs if case.varied_inputs else _probed
        checks = (_with_reused_buffers if case.probe == REUSED_BUFFERS else probe)(problem, case, seed, contestant)
        return Test(name=name, case=identity, checks=checks, baseline_checks=[])
    for redraws in range(MOST_REDRAWS + 1):
        trial = problem.draw(case, derive_seed(seed, f"redraw {redraws}") if redraws else seed)
        checks, baseline_checks = _checks_of_one_draw(trial, contestant, baseline)
        if not is_the_draws_fault(checks, baseline_checks):
            break
    return Test(name=name, case=identity, checks=checks, baseline_checks=baseline_checks, redraws=redraws)
