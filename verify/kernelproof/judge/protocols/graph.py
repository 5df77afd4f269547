"""The challenge's protocol: each side is one CUDA graph, replayed on a cold L2 and its own copy of fresh inputs.

A submission's runner only captures its graph. A `Replayer` times it.
"""

import abc
import statistics
from typing import Any, Literal

import torch
from torch.utils._pytree import tree_map_only

from kernelproof.judge.graphs import export
from kernelproof.judge.graphs.replayer import Replayer
from kernelproof.judge.guards.inputs import Inputs
from kernelproof.judge.guards.memory import cloned, poison
from kernelproof.judge.messages import Entrant
from kernelproof.judge.protocols.replay import Captured, ColdTimer
from kernelproof.judge.protocols.timer import Call, Reading, Side, SideMaker, Timer
from kernelproof.judge.runner.state import Runner
from kernelproof.judge.worker.remote import Remote
from kernelproof.judge.worker.session import Session
from kernelproof.plugin.board import Case
from kernelproof.plugin.problem import Data, Trial
from kernelproof.records.base import Check, Overhead
from kernelproof.rules.protocols.graph import GRAPH

CONTROL_REPLAYS = 9


def _capture(runner: Runner, data: Data, inputs: torch.Tensor) -> Any:
    return export.capture(runner, lambda: runner.call(tree_map_only(torch.Tensor, torch.Tensor.detach, data)), inputs)


class GraphSide(Side):
    inputs: Inputs

    @abc.abstractmethod
    def capture(self) -> None: ...

    def load_scalars(self, data: Data) -> None:
        # A graph has its scalars built in. It is captured again on earlier tensors, so no host code sees the new ones.
        if self.inputs.load_scalars(data):
            self.capture()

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

    def load(self, data: Data) -> None:
        self.load_scalars(data)
        poison(self.captured.output)
        self.inputs.load(data)

    def time(self) -> Reading:
        reading = Reading(self.timer.replay_ns(self.captured.replay))
        self.answer = cloned(self.captured.output)  # the other side's replay may use the same workspace
        return reading

    def check(self, trial: Trial) -> list[Check]:
        return trial.check(self.inputs.data, self.answer)


class RemoteSide(GraphSide):
    """A submission. Its runner has inputs on which to capture, and its replayer those that are timed."""

    def __init__(self, contestant: Remote, replayer: Replayer, data: Data) -> None:
        super().__init__()
        self.contestant, self.replayer, self.first_data = contestant, replayer, data
        self.captured_on, self.inputs = contestant.inputs_like(data), replayer.remote.inputs_like(data)
        self.values = replayer.remote.gpu_inputs(data)
        self.capture()

    def capture(self) -> None:
        self.captured_on.load(self.first_data)  # since each capture runs the kernel, which may write to its inputs
        self.captured_on.load_scalars(self.inputs.data)
        data = self.captured_on.data
        self.replayer.take_graph(self.contestant, _capture, data, self.contestant.gpu_inputs(data))

    def load(self, data: Data) -> None:
        self.load_scalars(data)
        self.inputs.load(data)

    def time(self) -> Reading:
        elapsed_ns, self.answer = self.replayer.replay(self.values)
        return Reading(elapsed_ns)

    def check(self, trial: Trial) -> list[Check]:
        with self.contestant.blame():
            return trial.check(self.inputs.checked(trial), self.answer)


class GraphTimer(Timer):
    protocol = GRAPH

    def __init__(self, _: torch.device) -> None:
        self.cold = ColdTimer()
        self.replayers: dict[Remote, Replayer] = {}  # by the submission's runner

    def contestant(self, session: Session, entrant: Entrant, role: str | None = None) -> Remote:
        replayer = Replayer(session, entrant, role)
        contestant = session.prepared(entrant, lambda remote: remote.ask(export.watch_cubins), role)
        self.replayers[contestant] = replayer
        return contestant

    def side(self, contestant: Remote, data: Data) -> Side:
        return RemoteSide(contestant, self.replayers[contestant], data)

    def rival(self, session: Session, role: Literal["baseline", "peer"], call: Call) -> SideMaker:
        def side(case: Case, data: Data) -> Side | None:
            is_refused = role == "peer" and call(Inputs(data).data) is None
            return None if is_refused else LocalSide(call, data, self.cold)

        return side

    def overhead(self) -> Overhead:
        return self.cold.overhead()


TIMER = GraphTimer
