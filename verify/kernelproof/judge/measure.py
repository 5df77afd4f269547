"""Runs implementations on one case, each on its own copy of the same inputs."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from kernelproof.archive.records import Check
from kernelproof.judge.messages import Timed, derive_seed
from kernelproof.judge.timing import Captured, ColdTimer
from kernelproof.problems.board import Case
from kernelproof.problems.problem import Data, Problem, Trial

Call = Callable[[Data], Any]


def cloned(tree: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.Tensor.clone, tree)


def run_once(call: Call, trial: Trial) -> list[Check]:
    data = cloned(trial.data)
    return trial.check(data, call(data))


def _severity(check: Check) -> float:
    return float("inf") if check.error is None else check.error / check.bound


@dataclass
class _Side:
    buffers: Data
    captured: Captured
    runs_ns: list[int] = field(default_factory=list)
    worst: dict[str, Check] = field(default_factory=dict)

    @classmethod
    def capture(cls, call: Call, data: Data) -> "_Side":
        buffers = cloned(data)
        return cls(buffers, Captured(lambda: call(buffers)))

    def load(self, data: Data) -> None:
        for name, value in data.items():
            if isinstance(value, torch.Tensor):
                self.buffers[name].copy_(value)

    def check(self, trial: Trial) -> None:
        for check in trial.check(self.buffers, self.captured.output):
            self.worst[check.name] = max(self.worst.get(check.name, check), check, key=_severity)

    @property
    def is_right(self) -> bool:
        return all(check.holds for check in self.worst.values())


def time_case(problem: Problem, case: Case, seed: int, calls: Sequence[Call], timer: ColdTimer) -> Timed:
    """`calls` is the implementation under test, then its rival if there is one. A wrong output ends the case."""
    capture_data = problem.draw(case, derive_seed(seed, "capture")).data
    sides = [_Side.capture(call, capture_data) for call in calls]
    overhead, needed = timer.overhead(), []
    for repetition in range(case.repetitions):
        trial = problem.draw(case, derive_seed(seed, repetition))
        needed.append(trial.work)
        for side in sides:
            side.load(trial.data)
        for side in sides if repetition % 2 else reversed(sides):
            side.runs_ns.append(timer.replay_ns(side.captured))
        for side in sides:
            side.check(trial)
        if not all(side.is_right for side in sides):
            break
    own, *rivals = sides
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
    )
