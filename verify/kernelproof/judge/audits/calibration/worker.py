"""The worker's part of `calibrate`: what launches and reads cost here, and the baseline timed against itself."""

import functools
import statistics
from collections.abc import Sequence
from typing import Any

import torch

from kernelproof.judge.messages import INJECTED_SLOWDOWN, Costs, Twins, derive_seed
from kernelproof.judge.protocols.graph import LocalSide
from kernelproof.judge.protocols.replay import Captured, ColdTimer
from kernelproof.judge.protocols.timer import Call, control_data, time_in_turn
from kernelproof.judge.worker.session import Session
from kernelproof.plugin.board import Case
from kernelproof.plugin.problem import Data, Problem, Rival

SIDES = 3  # a twin, the baseline, and a slowed twin
READ_BYTES = 4 << 30
SPIN_CYCLES = 2_000_000
REPETITIONS = 9


def _median_ns(call: Any, timer: ColdTimer) -> float:
    captured = Captured(call)
    return statistics.median(timer.replay_ns(captured.replay) for _ in range(REPETITIONS))


def measure_costs(timer: ColdTimer) -> Costs:
    overhead, buffer = timer.overhead(), torch.ones(READ_BYTES // 4, device="cuda")
    long_ns, short_ns = (_median_ns(functools.partial(torch.cuda._sleep, n), timer) for n in (SPIN_CYCLES, 0))
    read_ns = _median_ns(buffer.sum, timer) - overhead.overhead_ns
    return Costs(overhead=overhead, bytes_per_ns=READ_BYTES / read_ns, cycles_per_ns=SPIN_CYCLES / (long_ns - short_ns))


def _followed_by_spin(call: Call, cycles: int) -> Call:
    """Every side spins, if only for no cycles, so that the slowdown is the spin's length and not its launch."""
    return lambda data: (call(data), torch.cuda._sleep(cycles))


def time_twins(
    problem: Problem, case: Case, seed: int, twins: Sequence[Rival], costs: Costs, timer: ColdTimer
) -> Twins:
    """The baseline is in the middle, so its order with each of the others alternates as in a real run."""

    def draw(repetition: int) -> Data:
        return problem.draw(case, derive_seed(seed, repetition)).data

    first_data, overhead = control_data(problem, case, seed), timer.overhead()
    twin, baseline = (LocalSide(_followed_by_spin(rival.call, 0), first_data, timer) for rival in twins[:2])
    usual_ns = statistics.median(baseline.control_ns(draw(-1 - n)) for n in range(REPETITIONS))
    cycles = round(INJECTED_SLOWDOWN * (usual_ns - overhead.overhead_ns) * costs.cycles_per_ns)
    slowed = LocalSide(_followed_by_spin(twins[2].call, cycles), first_data, timer)
    readings = [time_in_turn([twin, baseline, slowed], draw(n), n) for n in range(case.repetitions)]
    twin_ns, baseline_ns, slowed_ns = ([reading.ns for reading in side] for side in zip(*readings, strict=True))
    return Twins(name=case.name, overhead=overhead, baseline_ns=baseline_ns, twin_ns=twin_ns, slowed_ns=slowed_ns)


def time_all_twins(session: Session) -> None:
    session.begin("building the baseline", "baseline")
    twins, timer = [session.problem.baseline() for _ in range(SIDES)], ColdTimer()
    session.ready(twins[0].about)
    session.send(costs := measure_costs(timer))
    for case in session.job.scored:
        session.begin(case.name, "baseline")
        session.send(time_twins(session.problem, case, session.seed(case.name), twins, costs, timer))
