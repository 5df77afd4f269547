"""The worker's part of `integrate`: one captured graph for each path, replayed step after step."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, cast

import torch

from kernelproof.errors import InputError
from kernelproof.judge.guards.memory import cloned
from kernelproof.judge.link.marks import Reading
from kernelproof.judge.messages import Looped, derive_seed
from kernelproof.judge.protocols.graph import GraphTimer, replay_in
from kernelproof.judge.protocols.replay import Captured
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
    def load(self, step: Sequence[Data]) -> None: ...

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


Stepper = Callable[[Sequence[Data]], tuple[Reading, torch.Tensor]]  # loads a step, replays it, and gives the stream


class Trace(NamedTuple):
    """One side's steps."""

    readings: list[Reading]
    drift: list[float]


def run_loop(loop: Loop, seed: int, own: Stepper, baseline: Stepper) -> tuple[Trace, Trace]:
    reference, traces = loop.reference(), {own: Trace([], []), baseline: Trace([], [])}
    for number in range(loop.steps):
        step = loop.step(number, derive_seed(seed, number))
        answers = {side: side(step) for side in ((own, baseline) if number % 2 else (baseline, own))}
        reference.load(step)
        expected = reference()
        for side, (reading, stream) in answers.items():
            traces[side].readings.append(reading)
            traces[side].drift.append(drift(stream, expected))
    return traces[own], traces[baseline]


def _build_the_baseline(runner: Runner) -> None:
    """A board's kernel runs among SGLang's, which are loaded before the submission is watched."""
    runner.kept["problem"].baseline_path()[1]()


def _capture_path(runner: Runner, board: str) -> None:
    contestant = runner.contestant
    assert contestant

    def prepare(weights: Weights) -> Any:
        return contestant.prepare(cloned(weights))

    runner.kept["path"] = runner.kept["problem"].with_submission(board, prepare, contestant.call)
    runner.kept["graph"] = Captured(runner.kept["path"])
    torch.cuda.synchronize()


def _load_step(runner: Runner, step: Sequence[Data]) -> None:
    runner.kept["path"].load(step)
    torch.cuda.synchronize()


def _submissions_stepper(session: Session, timer: GraphTimer) -> tuple[Remote, Stepper]:
    entrant = session.job.entrants[0].model_copy(update={"uses_sglang": True})
    session.begin("import")
    timer.equip(remote := session.confined(entrant))
    remote.ask(startup.build_problem, session.job.problem, session.setting)
    remote.ask(_build_the_baseline)
    session.import_into(remote, entrant)
    session.begin("the decode loop")
    remote.ask(_capture_path, session.job.board)

    def stepper(step: Sequence[Data]) -> tuple[Reading, torch.Tensor]:
        remote.ask(_load_step, remote.inputs_like(step).data)
        return replay_in(remote)

    return remote, stepper


def loop_beside_the_baseline(session: Session) -> None:
    session.begin("building the baseline", "baseline")
    loop, timer = cast(Loop, session.problem), GraphTimer(session.device)
    about, path = loop.baseline_path()
    captured = Captured(path)
    session.ready(about)

    def baseline(step: Sequence[Data]) -> tuple[Reading, torch.Tensor]:
        path.load(step)
        return Reading.trusted(timer.cold.replay_ns(captured)), captured.answer

    remote, own = _submissions_stepper(session, timer)
    session.begin_timing()
    overhead = timer.overhead()
    ours, theirs = run_loop(loop, session.seed("steps"), own, baseline)
    require_no_traces(remote)
    runs_ns, _, _, noise = timer.counted(remote, ours.readings, overhead)
    if noise:
        raise InputError(f"{noise}; run it again")
    baseline_runs_ns = [reading.ns for reading in theirs.readings]
    session.send(
        Looped(
            overhead=overhead,
            runs_ns=runs_ns,
            baseline_runs_ns=baseline_runs_ns,
            drift=ours.drift,
            baseline_drift=theirs.drift,
        )
    )
