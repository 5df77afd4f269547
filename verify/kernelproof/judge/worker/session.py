"""What every task of a worker starts from: its device, the board's problem, its runners and the way to the parent."""

import contextlib
import dataclasses
import functools
import math
import os
import pkgutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal

import torch

from kernelproof.errors import InputError
from kernelproof.judge.link.faults import Ended
from kernelproof.judge.messages import (
    Entrant,
    Job,
    Party,
    Raised,
    Ready,
    Send,
    Site,
    Stage,
    Started,
    Timing,
    derive_seed,
)
from kernelproof.judge.runner import compile_pool, startup
from kernelproof.judge.runner.main import Spare
from kernelproof.judge.runner.state import Runner
from kernelproof.judge.sandbox.environment import SCRATCH_VARIABLES
from kernelproof.judge.worker import interpreter
from kernelproof.judge.worker.machine import cuda_device, fingerprint, seed_torch
from kernelproof.judge.worker.remote import Blame, Remote
from kernelproof.judge.worker.usage import Usage
from kernelproof.plugin.board import Case
from kernelproof.plugin.problem import Data, Problem, Setting
from kernelproof.records.base import Baseline
from kernelproof.shipped.challenge import sglang_kernels

REHEARSAL_SHARE = 0.5  # of the time limit, at most


class Session:
    def __init__(self, job: Job, send: Send, spares: list[Spare]) -> None:
        self.job, self.send, self.spares = job, send, spares
        self.remotes: list[Remote] = []
        os.environ.update(job.environment | os.environ)
        if job.on_cpu:
            interpreter.enable()
        self.device = torch.device("cpu") if job.on_cpu else cuda_device(job.compute_capability)
        self.begin("drawing the weights", "judge")
        self.setting = Setting(self.device, job.weights_seed, quick=job.mode == "quick")
        if job.site:
            self.setting = dataclasses.replace(self.setting, origin=job.site.origin, folder=job.site.folder)
        seed_torch(self.setting.seed)
        self.problem: Problem = pkgutil.resolve_name(job.problem)(self.setting)

    def seed(self, case_name: str) -> int:
        return derive_seed(self.job.seed, case_name)

    def warm_up_data(self, case: Case) -> Data:
        return self.problem.draw(case, self.seed("warm-up")).data

    def begin(self, stage: str, party: Party = "submission") -> None:
        self.stage = stage
        self.send(Stage(name=stage, party=party))

    @contextlib.contextmanager
    def blaming(self, party: Party, role: str | None = None) -> Iterator[None]:
        """Whoever's stage it is, a failure in here is that party's."""
        try:
            yield
        except Exception:
            self.send(Stage(name=self.stage, party=party, role=role))
            raise

    def ready(self, about: Baseline | None, notice: str | None = None, doubts: Sequence[str] = ()) -> None:
        machine, setup = fingerprint(self.device), self.problem.setup
        self.send(Ready(machine=machine, setup=setup, rival=about, notice=notice, doubts=list(doubts)))

    @property
    def processes(self) -> list[int]:
        return [os.getpid(), *(remote.pid for remote in self.remotes if not remote.has_ended)]

    @property
    def has_interpreted(self) -> bool:
        return any(remote.has_interpreted for remote in self.remotes)

    @property
    def runners_environment(self) -> dict[str, str]:
        """For one that may see the user's. A runner that has its scratch space already keeps it."""
        names = self.job.environment.keys() - SCRATCH_VARIABLES if self.job.site else os.environ.keys()
        return {name: os.environ[name] for name in names if name in os.environ}

    def begin_timing(self) -> None:
        self.send(Timing(processes=len(self.processes)))

    def _remote(self, blame: Blame, owner: Entrant | Site | None) -> Remote:
        memory_limit_bytes = owner.confinement.memory_limit_bytes if owner else None
        spare = next(spare for spare in reversed(self.spares) if spare.kept_for in (None, owner and owner.scratch))
        self.spares.remove(spare)
        most_output_bytes = (memory_limit_bytes or math.inf) if self.job.on_cpu else math.inf
        self.remotes.append(remote := Remote(spare, self.device, blame, most_output_bytes))
        self.send(Started(pid=remote.pid, memory_limit_bytes=memory_limit_bytes))
        return remote

    def _open(self, remote: Remote) -> None:
        if self.job.on_cpu:
            remote.ask(startup.use_interpreter)
        remote.open()

    def rival_runner(self, role: Literal["baseline", "peer"]) -> Remote:
        """A process of the baseline's or the peer's own, which never sees a submission."""
        remote = self._remote(functools.partial(self.blaming, "baseline"), self.job.site)
        remote.ask(startup.use_environment, self.runners_environment)
        self._open(remote)
        remote.ask(startup.build_problem, self.job.problem, self.setting)
        remote.ask(startup.build_rival, role)
        return remote

    def confined(
        self, entrant: Entrant, role: str | None = None, before_the_gpu: Callable[[Runner], None] | None = None
    ) -> Remote:
        """A runner in the sandbox, which has not imported the submission yet."""
        remote = self._remote(functools.partial(self.blaming, "submission", role), entrant)
        if entrant.confinement.sandbox == "none":
            remote.ask(startup.use_environment, self.runners_environment)
        if not self.job.site:  # or else it entered before the board was loaded
            remote.ask(startup.enter_sandbox, entrant, self.job.on_cpu, sglang_kernels.builds_folder())
        if before_the_gpu:
            remote.ask(before_the_gpu)
        self._open(remote)
        return remote

    def import_into(self, remote: Remote, entrant: Entrant) -> None:
        remote.on_load = Usage(entrant, self.send).note
        helpers = {name: Path(str(module.__file__)) for name, module in self.problem.helpers.items()}
        remote.ask(startup.import_submission, entrant, helpers)

    def _prepare(self, remote: Remote) -> None:
        with remote.lending(self.problem.weights) as weights:
            remote.ask(startup.take_weights, weights)
        remote.ask(startup.prepare)

    def _rehearse(self, entrant: Entrant, role: str | None) -> None:
        """A runner that is thrown away compiles the solution's Triton kernels on all cores.

        A fault in it is left for the real runner to show, unless it is a broken rule.
        """
        self.begin("compiling")
        remote = self.confined(entrant, role)
        remote.deadline = time.monotonic() + REHEARSAL_SHARE * self.job.time_limit_s
        try:
            self.import_into(remote, entrant)
            if self.problem.weights is not None:
                self._prepare(remote)
            remote.ask(compile_pool.start_rehearsing)
            for case in self.job.cases:
                remote.ask(compile_pool.rehearse, remote.inputs_like(self.warm_up_data(case)).data)
            remote.ask(compile_pool.await_compilers)
        except TimeoutError:
            pass
        except Ended as ended:
            if isinstance(ended.cause, Raised) and ended.cause.kind == "invalid":
                raise
        finally:
            remote.kill()
            remote.unmap_blocks()

    def prepared(self, entrant: Entrant, equip: Callable[[Remote], None] | None, role: str | None = None) -> Remote:
        """`equip` readies its runner for timing. `role` names the solution in a failure, where there are two."""
        if ("prepare" in entrant.entry_points) != (self.problem.weights is not None):
            raise InputError(f"{self.job.board} must name `prepare` in `entry_points` if it has weights, and only then")
        if entrant.uses_triton and not self.job.on_cpu:
            self._rehearse(entrant, role)
        self.begin("import")
        remote = self.confined(entrant, role)
        if equip:
            equip(remote)
        self.import_into(remote, entrant)
        if self.problem.weights is not None:
            self.begin("prepare")
            self._prepare(remote)
        return remote
