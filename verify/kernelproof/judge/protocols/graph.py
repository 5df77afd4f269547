"""Times implementations on one case, each on its own copy of the same inputs."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelproof.boards.board import Case
from kernelproof.boards.problem import Data, Problem, Trial
from kernelproof.judge.guards.inputs import Inputs
from kernelproof.judge.guards.memory import poison
from kernelproof.judge.messages import Lap, Timed, derive_seed
from kernelproof.judge.protocols.replay import Captured, ColdTimer
from kernelproof.records.base import Check

Call = Callable[[Data], Any]

CONTROL_REPLAYS = 9
LAPS, LAP_NS, LAP_REPLAYS = 3, 5e6, range(2, 200)


def _severity(check: Check) -> float:
    return float("inf") if check.error is None or check.error > check.bound else check.error / (check.bound or 1)


@dataclass
class Side:
    call: Call
    inputs: Inputs
    captured: Captured
    runs_ns: list[int] = field(default_factory=list)
    worst: dict[str, Check] = field(default_factory=dict)

    @classmethod
    def capture(cls, call: Call, data: Data) -> "Side":
        inputs = Inputs(data)
        return cls(call, inputs, Captured(lambda: call(inputs.data)))

    def load(self, data: Data) -> None:
        # A graph has its scalars built in. It is captured again on the old tensors, so no host code sees the new ones.
        if self.inputs.load_scalars(data):
            self.captured = Captured(lambda: self.call(self.inputs.data))
        poison(self.captured.output)
        self.inputs.load(data)

    def check(self, trial: Trial, after: Data) -> None:
        for check in trial.check(after, self.captured.answer):
            self.worst[check.name] = max(self.worst.get(check.name, check), check, key=_severity)

    @property
    def is_right(self) -> bool:
        return all(check.holds for check in self.worst.values())

    def control_ns(self, data: Data, timer: ColdTimer) -> float:
        """Its time on fixed inputs, which can be compared with the same from another moment."""
        times = []
        for _ in range(CONTROL_REPLAYS):
            self.load(data)
            times.append(timer.replay_ns(self.captured))
        return statistics.median(times)

    def run_laps(self, send: Callable[[Lap], None]) -> None:
        """Replays back to back between two messages, which the parent times by its own clock."""
        replays = max(LAP_REPLAYS.start, min(round(LAP_NS / max(self.runs_ns[-1], 1)), LAP_REPLAYS.stop))
        for _ in range(LAPS):
            torch.cuda.synchronize()
            send(Lap(replays=0))
            for _ in range(replays):
                self.captured.graph.replay()
            torch.cuda.synchronize()
            send(Lap(replays=replays))


def capture_data(problem: Problem, case: Case, seed: int) -> Data:
    return problem.draw(case, derive_seed(seed, "capture")).data


def replay_in_turn(sides: Sequence[Side], data: Data, repetition: int, timer: ColdTimer) -> None:
    for side in sides:
        side.load(data)
    for side in sides if repetition % 2 else reversed(sides):
        side.runs_ns.append(timer.replay_ns(side.captured))


def time_case(
    problem: Problem,
    case: Case,
    seed: int,
    calls: Sequence[Call],
    timer: ColdTimer,
    send: Callable[[Lap], None] | None = None,
) -> Timed:
    """`calls` is the implementation under test, then its rival if there is one. A wrong output ends the case."""
    first_data = capture_data(problem, case, seed)
    own, *rivals = sides = [Side.capture(call, first_data) for call in calls]
    overhead, needed = timer.overhead(), []
    for repetition in range(case.repetitions):
        trial = problem.draw(case, derive_seed(seed, repetition))
        needed.append(trial.work)
        replay_in_turn(sides, trial.data, repetition, timer)
        own.check(trial, own.inputs.checked(trial))
        for rival in rivals:
            rival.check(trial, rival.inputs.data)
        if not all(side.is_right for side in sides):
            break
    rival_control_ns = rivals[0].control_ns(first_data, timer) if rivals and send else None
    if send:
        own.run_laps(send)
    return Timed(
        name=case.name,
        seed=seed,
        overhead=overhead,
        runs_ns=own.runs_ns,
        rival_runs_ns=[ns for rival in rivals for ns in rival.runs_ns],
        checks=list(own.worst.values()),
        rival_checks=[check for rival in rivals for check in rival.worst.values()],
        bytes=statistics.median(work.bytes for work in needed),
        flops=statistics.median(work.flops for work in needed),
        rival_beside_ns=rival_control_ns,
    )
