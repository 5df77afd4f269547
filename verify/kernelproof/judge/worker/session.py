"""What every task of a worker starts from: its device, the board's problem and the way to the parent."""

import pkgutil

import torch

from kernelproof.boards.board import Case
from kernelproof.boards.problem import Data, Problem, Setting
from kernelproof.judge.messages import REHEARSING, Job, Ready, Send, Stage, derive_seed, timer_module
from kernelproof.judge.protocols.timer import Timer
from kernelproof.judge.worker import interpreter
from kernelproof.judge.worker.contestant import Contestant
from kernelproof.judge.worker.machine import cuda_device, fingerprint
from kernelproof.records.base import Baseline


class Session:
    def __init__(self, job: Job, send: Send) -> None:
        self.job, self.send = job, send
        if job.on_cpu:
            interpreter.enable()
        self.device = torch.device("cpu") if job.on_cpu else cuda_device(job.compute_capability)
        send(Stage(name="drawing the weights", party="judge"))
        setting = Setting(self.device, job.seed, quick=job.mode == "quick", rehearsal=job.task == REHEARSING)
        self.problem: Problem = pkgutil.resolve_name(job.problem)(setting)

    def seed(self, case_name: str) -> int:
        return derive_seed(self.job.seed, case_name)

    def warm_up_data(self, case: Case) -> Data:
        return self.problem.draw(case, self.seed("warm-up")).data

    def timer(self) -> Timer:
        return pkgutil.resolve_name(f"{timer_module(self.job.protocol)}:TIMER")(self.device)

    def ready(self, about: Baseline | None, notice: str | None = None) -> None:
        self.send(Ready(machine=fingerprint(self.device), setup=self.problem.setup, rival=about, notice=notice))

    def imported(self) -> Contestant:
        self.send(Stage(name="import", party="submission"))
        return Contestant(self.job, self.problem, self.device, self.send)

    def prepared(self) -> Contestant:
        contestant = self.imported()
        if self.problem.weights is not None:
            self.send(Stage(name="prepare", party="submission"))
            contestant.prepare(self.problem.weights)
        return contestant
