"""The worker's part of `integrate`: one captured graph for each path, replayed step after step."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import torch

from kernelproof.boards.compare import row_errors
from kernelproof.boards.problem import Data, Weights
from kernelproof.judge.messages import Looped, Stage
from kernelproof.judge.protocols.replay import Captured, ColdTimer
from kernelproof.judge.worker.session import Session
from kernelproof.records.base import Baseline

LARGEST_DRIFT = 1e6  # which stands for NaN too


class Path(Protocol):
    def load(self, step: Sequence[Data]) -> None: ...

    def __call__(self) -> torch.Tensor: ...


class Loop(Protocol):
    """What a board's `decode_loop` names."""

    steps: int

    def step(self, number: int) -> Sequence[Data]: ...

    def reference(self) -> Path: ...

    def baseline_path(self) -> tuple[Baseline, Path]: ...

    def with_submission(self, board: str, prepare: Callable[[Weights], Any], call: Callable[..., Any]) -> Path: ...


def drift(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The mean of the tokens' relative errors."""
    return float(row_errors(found, expected).mean().nan_to_num(LARGEST_DRIFT).clamp_max(LARGEST_DRIFT))


def run_loop(loop: Loop, own: Path, baseline: Path, timer: ColdTimer) -> Looped:
    reference, graphs = loop.reference(), [Captured(own), Captured(baseline)]
    looped = Looped(overhead=timer.overhead(), runs_ns=[], baseline_runs_ns=[], drift=[], baseline_drift=[])
    sides = list(
        zip(graphs, (looped.runs_ns, looped.baseline_runs_ns), (looped.drift, looped.baseline_drift), strict=True)
    )
    for number in range(loop.steps):
        step = loop.step(number)
        for path in (own, baseline, reference):
            path.load(step)
        for graph, times, _ in sides if number % 2 else reversed(sides):
            times.append(timer.replay_ns(graph))
        expected = reference()
        for graph, _, drifts in sides:
            drifts.append(drift(graph.answer, expected))
    return looped


def loop_beside_the_baseline(session: Session) -> None:
    session.send(Stage(name="building the baseline", party="baseline"))
    loop, timer = cast(Loop, session.problem), ColdTimer()
    about, baseline = loop.baseline_path()
    baseline()
    session.ready(about)
    contestant = session.imported()
    session.send(Stage(name="the decode loop", party="submission"))
    own = loop.with_submission(session.job.board, contestant.prepare, contestant.call)
    looped = run_loop(loop, own, baseline, timer)
    contestant.require_no_traces()
    session.send(looped)
