"""The process that runs a submission: `python -m kernelproof.judge.worker.main CHANNEL_FD`, with its job on stdin."""

import contextlib
import ctypes
import os
import pkgutil
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, cast

import torch

from kernelproof.boards.problem import NotInstalled, OtherVersion, Problem, Setting
from kernelproof.errors import InputError
from kernelproof.judge.audits.calibration import worker as calibration
from kernelproof.judge.audits.decode_loop.worker import Loop, run_loop
from kernelproof.judge.audits.profile.worker import trace_case
from kernelproof.judge.guards.violation import Violation
from kernelproof.judge.messages import Event, Finished, Job, Raised, Ready, Stage, Tested, Unusable, derive_seed
from kernelproof.judge.protocols.graph import Call, Side, capture_data, time_case
from kernelproof.judge.protocols.replay import ColdTimer
from kernelproof.judge.worker import interpreter
from kernelproof.judge.worker.contestant import Contestant
from kernelproof.judge.worker.machine import fingerprint, hopper_device
from kernelproof.judge.worker.testing import run_test
from kernelproof.records.base import Baseline, FailureKind

PR_SET_PDEATHSIG = 1


class Worker:
    def __init__(self, job: Job, send: Callable[[Event], None]) -> None:
        self.job, self.send = job, send
        if job.mode == "cpu":
            interpreter.enable()
        self.device = torch.device("cpu") if job.mode == "cpu" else hopper_device()
        send(Stage(name="drawing the weights", party="judge"))
        setting = Setting(self.device, job.seed, quick=job.mode == "quick", rehearsal=job.task == "rehearse")
        self.problem: Problem = pkgutil.resolve_name(job.problem)(setting)

    def _seed(self, case_name: str) -> int:
        return derive_seed(self.job.seed, case_name)

    def _ready(self, about: Baseline | None, notice: str | None = None) -> None:
        self.send(Ready(machine=fingerprint(self.device), setup=self.problem.setup, rival=about, notice=notice))

    def _refuse(self, violation: Violation) -> NoReturn:
        self.send(Raised(kind="invalid", message=str(violation), rule=violation.rule))
        os._exit(1)

    def _baseline(self) -> Call | None:
        """Runs every case once, so that SGLang's builds fall outside the submission's time."""
        self.send(Stage(name="building the baseline", party="baseline"))
        rival, notice = None, None
        if self.device.type == "cuda":
            try:
                rival = self.problem.baseline()
            except NotInstalled as missing:
                if self.job.needs_baseline and not isinstance(missing, OtherVersion):
                    raise
                notice = f"No speedup can be given: {missing}."
        self._ready(rival.about if rival else None, notice)
        if rival is None:
            return None
        for case in [*self.job.tests, *self.job.scored]:
            rival.call(self.problem.draw(case, self._seed("warm-up")).data)
        torch.cuda.synchronize()
        return rival.call

    def _time_alone(self, baseline: Call, timer: ColdTimer) -> dict[str, float]:
        """Before the submission has been imported."""
        self.send(Stage(name="timing the baseline alone", party="baseline"))
        draws = ((case.name, capture_data(self.problem, case, self._seed(case.name))) for case in self.job.scored)
        return {name: Side.capture(baseline, data).control_ns(data, timer) for name, data in draws}

    def _imported(self) -> Contestant:
        self.send(Stage(name="import", party="submission"))
        return Contestant(self.job, self.problem, self.device, self._refuse)

    def _prepared(self) -> Contestant:
        contestant = self._imported()
        if self.problem.weights is not None:
            self.send(Stage(name="prepare", party="submission"))
            contestant.prepare(self.problem.weights)
        return contestant

    def judge(self) -> None:
        job, baseline = self.job, self._baseline()
        sys.stdin.read()  # until the parent says to go ahead
        timer = ColdTimer() if job.scored else None
        alone_ns = self._time_alone(baseline, timer) if baseline and timer else {}
        contestant = self._prepared()
        for case in [*job.tests, *job.hidden, *job.probes]:
            self.send(Stage(name=case.name, party="submission"))
            rival = baseline if case in job.tests else None  # other shapes would have it compile for minutes
            test = run_test(self.problem, case, self._seed(case.name), contestant, rival)
            contestant.require_no_traces()
            self.send(Tested(test=test))
        calls: list[Call] = [contestant.call, baseline] if baseline else [contestant.call]
        for case in job.scored:
            assert timer
            self.send(Stage(name=case.name, party="submission"))
            timed = time_case(self.problem, case, self._seed(case.name), calls, timer, self.send)
            contestant.require_no_traces()
            self.send(timed.model_copy(update={"rival_alone_ns": alone_ns.get(case.name)}))

    def rehearse(self) -> None:
        from kernelproof.judge.worker.rehearsal import compiling_in_parallel  # here, because it imports Triton

        job, contestant = self.job, self._prepared()
        with compiling_in_parallel():
            for case in [*job.tests, *job.hidden, *job.probes, *job.scored]:
                self.send(Stage(name=case.name, party="submission"))
                contestant.call(self.problem.draw(case, self._seed("warm-up")).data)

    def trace(self) -> None:
        self._ready(None)
        contestant, timer = self._prepared(), ColdTimer()
        for case in self.job.scored:
            self.send(Stage(name=case.name, party="submission"))
            self.send(trace_case(self.problem, case, self._seed(case.name), contestant.call, timer))

    def time_peer(self) -> None:
        self.send(Stage(name="building the peer", party="baseline"))
        if (peer := self.problem.peer()) is None:
            return
        self._ready(peer.about)
        timer = ColdTimer()
        for case in self.job.scored:
            self.send(Stage(name=f"the peer's {case.name}", party="baseline"))
            if peer.call(self.problem.draw(case, self._seed("warm-up")).data) is not None:
                self.send(time_case(self.problem, case, self._seed(case.name), [peer.call], timer))

    def calibrate(self) -> None:
        self.send(Stage(name="building the baseline", party="baseline"))
        twins, timer = [self.problem.baseline() for _ in range(calibration.SIDES)], ColdTimer()
        self._ready(twins[0].about)
        self.send(costs := calibration.measure_costs(timer))
        for case in self.job.scored:
            self.send(Stage(name=case.name, party="baseline"))
            self.send(calibration.time_twins(self.problem, case, self._seed(case.name), twins, costs, timer))

    def integrate(self) -> None:
        self.send(Stage(name="building the baseline", party="baseline"))
        loop, timer = cast(Loop, self.problem), ColdTimer()
        about, baseline = loop.baseline_path()
        baseline()
        self._ready(about)
        contestant = self._imported()
        self.send(Stage(name="the decode loop", party="submission"))
        looped = run_loop(
            loop, loop.with_submission(self.job.board, contestant.prepare, contestant.call), baseline, timer
        )
        contestant.require_no_traces()
        self.send(looped)


def _describe(error: BaseException, submission: Path) -> Raised:
    if isinstance(error, Violation):
        return Raised(kind="invalid", message=str(error), rule=error.rule)
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(submission)]
    while error.__cause__ and type(error).__name__ in ("CompilationError", "InterpreterError"):
        error = error.__cause__  # Triton wraps the cause in a listing of each calling kernel
    text = str(getattr(error, "error_message", None) or error).strip().partition("\n")[0]
    exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in text
    kind: FailureKind = "out of memory" if exhausted else "error"
    place = f" (line {lines[-1]})" if lines else ""
    return Raised(kind=kind, message=f"{type(error).__name__}{': ' if text else ''}{text[:300]}{place}")


def _volunteer_to_die() -> None:
    """With the parent, even if that is killed outright, and before it if the machine runs out of memory."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")


def main(channel_fd: str) -> None:
    _volunteer_to_die()
    password, job = sys.stdin.readline().strip(), Job.model_validate_json(sys.stdin.readline())
    os.set_inheritable(int(channel_fd), False)
    with os.fdopen(int(channel_fd), "w", buffering=1) as channel:

        def send(event: Event) -> None:
            channel.write(f"{password}{event.model_dump_json()}\n")

        try:
            getattr(Worker(job, send), job.task)()
            send(Finished())
        except (InputError, NotInstalled) as error:
            send(Unusable(message=str(error)))
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            send(_describe(error, job.submission))


if __name__ == "__main__":
    main(*sys.argv[1:])
