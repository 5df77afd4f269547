"""The challenge's protocol: each side is one CUDA graph, replayed on a cold L2 and its own copy of fresh inputs.

A submission's graph lives in its runner, and so do the events that time it. The worker holds every sample against
its own clock.
"""

import abc
import statistics
from collections.abc import Sequence
from time import perf_counter_ns
from typing import Any, Literal

import torch
from torch.utils._pytree import tree_map_only

from kernelproof.judge.guards.clock import Counted, cost_of_the_marks, held_against_the_marks
from kernelproof.judge.guards.inputs import Inputs
from kernelproof.judge.guards.memory import cloned, poison
from kernelproof.judge.guards.violation import Violation
from kernelproof.judge.link.marks import CLEAR, Reading
from kernelproof.judge.protocols.replay import Captured, ColdTimer
from kernelproof.judge.protocols.timer import Call, Side, SideMaker, Timer
from kernelproof.judge.runner.state import Runner
from kernelproof.judge.worker.remote import Remote
from kernelproof.judge.worker.session import Session
from kernelproof.plugin.board import Case
from kernelproof.plugin.problem import Data, Trial
from kernelproof.records.base import Check, Overhead
from kernelproof.rules.protocols.graph import GRAPH

CONTROL_REPLAYS = 9
MARKS_REPLAYS, MARKS_TRIES = 100, 3


def _make_timer(runner: Runner) -> None:
    runner.kept["timer"] = timer = ColdTimer(runner.marks)
    runner.kept["graph"] = timer.two_nodes


def _capture(runner: Runner, data: Data) -> None:
    runner.kept.pop("graph", None)  # first, so that its memory can be used again
    runner.kept["graph"] = Captured(lambda: runner.call(tree_map_only(torch.Tensor, torch.Tensor.detach, data)))
    torch.cuda.synchronize()


def _poison(runner: Runner) -> None:
    poison(runner.kept["graph"].output)
    torch.cuda.synchronize()


def _replay(runner: Runner) -> Sequence[Any]:
    elapsed_ns = runner.kept["timer"].launch(runner.kept["graph"])
    output = runner.hand_over(runner.kept["graph"].output)
    return [elapsed_ns(), output]


def replay_in(remote: Remote) -> tuple[Reading, Any]:
    """Replays the runner's graph, and gives its output too."""
    with remote.blame():
        remote.marks.set(CLEAR)
        since_ns = perf_counter_ns()
        remote.start(_replay)
        seen = remote.marks.between(since_ns, remote.has_replied)
        match remote.finish():
            case [int(ns), output] if seen:
                return Reading(ns, *seen), cloned(remote.output(output))
        raise Violation("parent's clock", "a replay left no marks for the judge's clock")


class GraphSide(Side):
    inputs: Inputs

    @abc.abstractmethod
    def capture(self) -> None: ...

    @abc.abstractmethod
    def poison(self) -> None: ...

    def load(self, data: Data) -> None:
        # A graph has its scalars built in. It is captured again on the old tensors, so no host code sees the new ones.
        if self.inputs.load_scalars(data):
            self.capture()
        self.poison()
        self.inputs.load(data)

    def control_ns(self, data: Data) -> float:
        times = []
        for _ in range(CONTROL_REPLAYS):
            self.load(data)
            times.append(self.time().ns)
        return statistics.median(times)


class LocalSide(GraphSide):
    """A baseline or a peer, in the worker's own process."""

    def __init__(self, call: Call, data: Data, timer: ColdTimer) -> None:
        super().__init__()
        self.call, self.inputs, self.timer = call, Inputs(data), timer
        self.capture()

    def capture(self) -> None:
        self.captured = Captured(lambda: self.call(self.inputs.data))

    def poison(self) -> None:
        poison(self.captured.output)

    def time(self) -> Reading:
        return Reading.trusted(self.timer.replay_ns(self.captured))

    def check(self, trial: Trial) -> list[Check]:
        return trial.check(self.inputs.data, self.captured.answer)


class RemoteSide(GraphSide):
    def __init__(self, remote: Remote, data: Data) -> None:
        super().__init__()
        self.remote, self.inputs = remote, remote.inputs_like(data)
        self.capture()

    def capture(self) -> None:
        self.remote.ask(_capture, self.inputs.data)

    def poison(self) -> None:
        self.remote.ask(_poison)

    def time(self) -> Reading:
        reading, self.answer = replay_in(self.remote)
        return reading

    def check(self, trial: Trial) -> list[Check]:
        with self.remote.blame():
            return trial.check(self.inputs.checked(trial), self.answer)


class GraphTimer(Timer):
    protocol = GRAPH

    def __init__(self, _: torch.device) -> None:
        self.cold = ColdTimer()
        self.marks_ns: dict[Remote, float | None] = {}

    def equip(self, remote: Remote) -> None:
        remote.ask(_make_timer)
        costs = (cost_of_the_marks([replay_in(remote)[0] for _ in range(MARKS_REPLAYS)]) for _ in range(MARKS_TRIES))
        self.marks_ns[remote] = next((cost for cost in costs if cost is not None), None)

    def side(self, contestant: Remote, data: Data) -> Side:
        return RemoteSide(contestant, data)

    def rival(self, session: Session, role: Literal["baseline", "peer"], call: Call) -> SideMaker:
        def side(case: Case, data: Data) -> Side | None:
            is_refused = role == "peer" and call(Inputs(data).data) is None
            return None if is_refused else LocalSide(call, data, self.cold)

        return side

    def overhead(self) -> Overhead:
        return self.cold.overhead()

    def samples(self, side: Side, other: Side | None, overhead: Overhead) -> Counted:
        if not isinstance(side, RemoteSide):
            return Counted([reading.ns for reading in side.readings])
        return self.counted(side.remote, side.readings, overhead)

    def counted(self, remote: Remote, readings: Sequence[Reading], overhead: Overhead) -> Counted:
        with remote.blame():
            return held_against_the_marks(readings, self.marks_ns[remote], overhead.overhead_ns)


TIMER = GraphTimer
