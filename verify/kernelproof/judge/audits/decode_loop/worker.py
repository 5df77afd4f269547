"""The worker's part of `integrate`: one captured graph for each path, replayed step after step."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, cast

import torch

from kernelproof.judge.graphs import export
from kernelproof.judge.graphs.replayer import Replayer
from kernelproof.judge.guards.memory import cloned, copy_into
from kernelproof.judge.messages import Looped, derive_seed
from kernelproof.judge.protocols.replay import Captured, ColdTimer
from kernelproof.judge.runner import startup
from kernelproof.judge.runner.state import Runner
from kernelproof.judge.worker.correctness import require_no_traces
from kernelproof.judge.worker.remote import Remote
from kernelproof.judge.worker.session import Session
from kernelproof.plugin.checks import row_errors
from kernelproof.plugin.problem import Data, Weights
from kernelproof.records.base import Baseline

LARGEST_DRIFT = 1e6  # which stands for NaN too


class Path(Protocol):
    data: Sequence[Data]  # each layer's tensors, into which a step's are copied

    def __call__(self) -> torch.Tensor: ...


class Loop(Protocol):
    """What a board's `decode_loop` names."""

    steps: int

    def step(self, number: int, seed: int) -> Sequence[Data]: ...

    def reference(self) -> Path: ...

    def baseline_path(self) -> tuple[Baseline, Path]: ...

    def with_submission(self, board: str, prepare: Callable[[Weights], Any], call: Callable[..., Any]) -> Path: ...


def drift(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The mean of the tokens' relative errors."""
    return float(row_errors(found, expected).mean().nan_to_num(LARGEST_DRIFT).clamp_max(LARGEST_DRIFT))


Stepper = Callable[[Sequence[Data]], tuple[int, torch.Tensor]]  # loads a step, replays it, and gives the stream


class Trace(NamedTuple):
    """One side's steps."""

    runs_ns: list[int]
    drift: list[float]


def run_loop(loop: Loop, seed: int, own: Stepper, baseline: Stepper) -> tuple[Trace, Trace]:
    reference, traces = loop.reference(), {own: Trace([], []), baseline: Trace([], [])}
    for number in range(loop.steps):
        step = loop.step(number, derive_seed(seed, number))
        answers = {side: side(step) for side in ((own, baseline) if number % 2 else (baseline, own))}
        copy_into(reference.data, step)
        expected = reference()
        for side, (elapsed_ns, stream) in answers.items():
            traces[side].runs_ns.append(elapsed_ns)
            traces[side].drift.append(drift(stream, expected))
    return traces[own], traces[baseline]


def _build_the_baseline(runner: Runner) -> None:
    """A board's kernel runs among SGLang's, which are loaded before the submission is watched."""
    runner.kept["problem"].baseline_path()[1]()


def _capture_path(runner: Runner, board: str) -> Any:
    contestant = runner.contestant
    assert contestant

    def prepare(weights: Weights) -> Any:
        return contestant.prepare(cloned(weights))

    runner.kept["path"] = path = runner.kept["problem"].with_submission(board, prepare, contestant.call)
    return export.capture(runner, path, path.data)


def _submissions_stepper(session: Session) -> tuple[Remote, Stepper]:
    entrant = session.job.entrants[0].model_copy(update={"uses_sglang": True})
    session.begin("import")
    replayer, remote = Replayer(session, entrant), session.confined(entrant)
    remote.ask(export.watch_cubins)
    remote.ask(startup.build_problem, session.job.problem, session.setting)
    remote.ask(_build_the_baseline)
    session.import_into(remote, entrant)
    session.begin("the decode loop")
    replayer.take_graph(remote, _capture_path, session.job.board)

    def stepper(step: Sequence[Data]) -> tuple[int, torch.Tensor]:
        return replayer.replay(replayer.remote.inputs_like(step).data)

    return remote, stepper


def loop_beside_the_baseline(session: Session) -> None:
    session.begin("building the baseline", "baseline")
    loop, timer = cast(Loop, session.problem), ColdTimer()
    about, path = loop.baseline_path()
    captured = Captured(path)
    session.ready(about)

    def baseline(step: Sequence[Data]) -> tuple[int, torch.Tensor]:
        copy_into(path.data, step)
        return timer.replay_ns(captured.replay), captured.output.clone()

    remote, own = _submissions_stepper(session)
    session.begin_timing()
    overhead = timer.overhead()
    ours, theirs = run_loop(loop, session.seed("steps"), own, baseline)
    require_no_traces(remote)
    session.send(
        Looped(
            overhead=overhead,
            runs_ns=ours.runs_ns,
            baseline_runs_ns=theirs.runs_ns,
            drift=ours.drift,
            baseline_drift=theirs.drift,
        )
    )
