"""The process that runs a submission: `python -m kernelproof.judge.worker JOB_FILE CHANNEL_FD`."""

import importlib.util
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch

from kernelproof.archive.records import FailureKind, Test
from kernelproof.errors import InputError
from kernelproof.judge import interpreter
from kernelproof.judge.machine import fingerprint, hopper_device
from kernelproof.judge.measure import Call, cloned, run_once, time_case
from kernelproof.judge.messages import Event, Finished, Job, Raised, Ready, Stage, Tested, Unusable, derive_seed
from kernelproof.judge.timing import ColdTimer
from kernelproof.judge.tracing import trace_case
from kernelproof.problems.problem import NotInstalled, Problem, Setting


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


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

    def _baseline(self) -> Call | None:
        """Runs every case once, so that SGLang's builds fall outside the submission's time."""
        self.send(Stage(name="building the baseline", party="baseline"))
        rival, notice = None, None
        if self.device.type == "cuda":
            try:
                rival = self.problem.baseline()
            except NotInstalled as missing:
                if self.job.needs_baseline:
                    raise
                notice = f"No speedup can be given: {missing}."
        about = rival.about if rival else None
        self.send(Ready(machine=fingerprint(self.device), setup=self.problem.setup, rival=about, notice=notice))
        if rival is None:
            return None
        for case in [*self.job.tests, *self.job.scored]:
            rival.call(self.problem.draw(case, self._seed("warm-up")).data)
        torch.cuda.synchronize()
        return rival.call

    def _submission(self, path: Path) -> Call:
        self.send(Stage(name="import", party="submission"))
        sys.modules.update(self.problem.helpers)
        module = _import_file(path)
        for name in self.job.entry_points:
            if not callable(getattr(module, name, None)):
                raise InputError(f"defines no `{name}`")
        if self.problem.weights is None:
            return module.kernel_fn
        self.send(Stage(name="prepare", party="submission"))
        state = cloned(module.prepare(cloned(self.problem.weights)))  # as the challenge's judge does
        return lambda data: module.kernel_fn(data, state)

    def judge(self, path: Path) -> None:
        baseline = self._baseline()
        sys.stdin.read()  # until the parent says to go ahead
        submission = self._submission(path)
        for case in self.job.tests:
            self.send(Stage(name=case.name, party="submission"))
            seed = self._seed(case.name)
            trial = self.problem.draw(case, seed)
            baseline_checks = run_once(baseline, trial) if baseline else []
            checks, identity = run_once(submission, trial), case.identity | {"seed": seed}
            self.send(Tested(test=Test(name=case.name, case=identity, checks=checks, baseline_checks=baseline_checks)))
        if self.job.scored:
            timer, calls = ColdTimer(), [submission, baseline] if baseline else [submission]
            for case in self.job.scored:
                self.send(Stage(name=case.name, party="submission"))
                self.send(time_case(self.problem, case, self._seed(case.name), calls, timer))

    def rehearse(self, path: Path) -> None:
        from kernelproof.judge.rehearsal import compiling_in_parallel  # here, because it imports Triton

        submission = self._submission(path)
        with compiling_in_parallel():
            for case in [*self.job.tests, *self.job.scored]:
                self.send(Stage(name=case.name, party="submission"))
                submission(self.problem.draw(case, self._seed("warm-up")).data)

    def trace(self, path: Path) -> None:
        self.send(Ready(machine=fingerprint(self.device), setup=self.problem.setup, rival=None, notice=None))
        submission, timer = self._submission(path), ColdTimer()
        for case in self.job.scored:
            self.send(Stage(name=case.name, party="submission"))
            self.send(trace_case(self.problem, case, self._seed(case.name), submission, timer))

    def time_peer(self) -> None:
        self.send(Stage(name="building the peer", party="baseline"))
        if (peer := self.problem.peer()) is None:
            return
        self.send(Ready(machine=fingerprint(self.device), setup=self.problem.setup, rival=peer.about, notice=None))
        timer = ColdTimer()
        for case in self.job.scored:
            self.send(Stage(name=f"the peer's {case.name}", party="baseline"))
            if peer.call(self.problem.draw(case, self._seed("warm-up")).data) is not None:
                self.send(time_case(self.problem, case, self._seed(case.name), [peer.call], timer))


def _describe(error: BaseException, submission: Path) -> Raised:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(submission)]
    while error.__cause__ and type(error).__name__ in ("CompilationError", "InterpreterError"):
        error = error.__cause__  # Triton wraps the cause in a listing of each calling kernel
    text = str(getattr(error, "error_message", None) or error).strip().partition("\n")[0]
    exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in text
    kind: FailureKind = "out of memory" if exhausted else "error"
    place = f" (line {lines[-1]})" if lines else ""
    return Raised(kind=kind, message=f"{type(error).__name__}{': ' if text else ''}{text[:300]}{place}")


def main(job_file: str, channel_fd: str) -> None:
    job = Job.model_validate_json(Path(job_file).read_bytes())
    os.set_inheritable(int(channel_fd), False)
    with os.fdopen(int(channel_fd), "w", buffering=1) as channel:

        def send(event: Event) -> None:
            channel.write(event.model_dump_json() + "\n")

        try:
            worker = Worker(job, send)
            if job.task == "judge":
                worker.judge(job.submission)
            elif job.task == "rehearse":
                worker.rehearse(job.submission)
            elif job.task == "trace":
                worker.trace(job.submission)
            else:
                worker.time_peer()
            send(Finished())
        except (InputError, NotInstalled) as error:
            send(Unusable(message=str(error)))
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            send(_describe(error, job.submission))


if __name__ == "__main__":
    main(*sys.argv[1:])
