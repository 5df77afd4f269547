"""The challenge's protocol: each side is one CUDA graph, replayed on a cold L2 and its own copy of fresh inputs."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from kernelproof.boards.board import Case
from kernelproof.boards.problem import Data, Problem, Trial
from kernelproof.judge.guards.inputs import Inputs
from kernelproof.judge.guards.memory import poison
from kernelproof.judge.messages import Lap, Timed, derive_seed
from kernelproof.judge.protocols.replay import Captured, ColdTimer
from kernelproof.judge.protocols.timer import Call, WorstChecks, control_data, timed_case
from kernelproof.judge.worker.contestant import Contestant

CONTROL_REPLAYS = 9
LAPS, LAP_NS, LAP_REPLAYS = 3, 5e6, range(2, 200)


@dataclass
class Side:
    call: Call
    inputs: Inputs
    captured: Captured
    runs_ns: list[int] = field(default_factory=list)
    worst: WorstChecks = field(default_factory=WorstChecks)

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
        self.worst.add(trial.check(after, self.captured.answer))

    def control_ns(self, data: Data, timer: ColdTimer) -> float:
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
    first_data = control_data(problem, case, seed)
    own, *rivals = sides = [Side.capture(call, first_data) for call in calls]
    overhead, needed = timer.overhead(), []
    for repetition in range(case.repetitions):
        trial = problem.draw(case, derive_seed(seed, repetition))
        needed.append(trial.work)
        replay_in_turn(sides, trial.data, repetition, timer)
        own.check(trial, own.inputs.checked(trial))
        for rival in rivals:
            rival.check(trial, rival.inputs.data)
        if not all(side.worst.hold for side in sides):
            break
    rival_control_ns = rivals[0].control_ns(first_data, timer) if rivals and send else None
    if send:
        own.run_laps(send)
    return timed_case(case, seed, sides, needed, overhead, rival_control_ns)


class GraphTimer:
    def __init__(self, _: torch.device) -> None:
        self.timer = ColdTimer()

    def control_ns(self, baseline: Call, data: Data) -> float:
        return Side.capture(baseline, data).control_ns(data, self.timer)

    def time_submission(
        self, problem: Problem, case: Case, seed: int, contestant: Contestant, baseline: Call | None
    ) -> Timed:
        calls: list[Call] = [contestant.call, baseline] if baseline else [contestant.call]
        return time_case(problem, case, seed, calls, self.timer, contestant.send)

    def time_pair(self, problem: Problem, case: Case, seed: int, new: Call, old: Call) -> Timed:
        return time_case(problem, case, seed, [new, old], self.timer)

    def time_peer(self, problem: Problem, case: Case, seed: int, peer: Call) -> Timed:
        return time_case(problem, case, seed, [peer], self.timer)


TIMER = GraphTimer
