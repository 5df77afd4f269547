"""Worker processes that compile side by side, and are then timed one at a time.

Each times what it compiled, so no compiler's cache has to be read back. One that dies is replaced, and the side that
it was running gets the blame.
"""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path

from kernelproof.errors import InputError
from kernelproof.judge.audits.survey.messages import Doing, Done, Dying, Surveyed, Task
from kernelproof.judge.host.process import kill_group
from kernelproof.records.base import Machine
from kernelproof.records.survey import OURS, Cause, SurveyCase, Untimed

WORKER = "kernelproof.judge.audits.survey.worker"
# The workers fill the cores already.
ONE_THREAD = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "HUMMING_MAX_PARALLEL_BUILD_WORKERS": "2", "OMP_NUM_THREADS": "1"}
Progress = Callable[[str, int, int], None]  # a stage, and how many of how many cases are through it


class Worker:
    def __init__(self, device: str, log: Path) -> None:
        self.device, self.log = device, log
        self.task: Task | None = None
        self.compiled: list[Task] = []
        self.start()

    def start(self) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        command = [sys.executable, "-P", "-u", "-m", WORKER, str(theirs.fileno()), self.device]
        with theirs, self.log.open("ab") as log:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | ONE_THREAD,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.doing: Doing | None = None
        self.has_started, self.heard_at = False, time.monotonic()

    def give(self, task: Task) -> None:
        self.task, self.doing, self.heard_at = task, None, time.monotonic()
        with contextlib.suppress(OSError):  # it has died, which shows when it is next listened to
            self.connection.send(task)

    def stop(self) -> None:
        kill_group(self.process)
        self.connection.close()


class Crew:
    def __init__(self, patience_s: float, progress: Progress) -> None:
        self.patience_s, self.progress = patience_s, progress
        self.workers: list[Worker] = []
        self.machine: Machine | None = None
        self.cases: list[SurveyCase] = []
        self.untimed: list[Untimed] = []

    def _replace(self, worker: Worker, task: Task, kind: Cause, message: str) -> None:
        worker.stop()
        if not worker.has_started:
            raise InputError(f"the survey's worker did not start: {message}; its log is {worker.log}")
        doing = worker.doing  # None between cases, where nobody is to blame
        if doing and doing.side == OURS:
            self.untimed.append(task.untimed(doing.load, OURS, kind, message))
            task = replace(task, subject=task.subject.without(doing.load))
        elif doing:
            lost = kind, f'at "{doing.load}": {message}'
            task = replace(task, lost_peers=task.lost_peers | {doing.side: lost})
        worker.start()
        worker.give(task)

    def _hear(self, worker: Worker, task: Task) -> None:
        try:
            message = worker.connection.recv()
        except (EOFError, OSError):
            worker.stop()
            message = Dying(f"its process ended with status {worker.process.returncode}")
        worker.heard_at = time.monotonic()
        match message:
            case Machine():
                self.machine = message
            case Doing():
                worker.doing, worker.has_started = message, True
            case Dying():
                self._replace(worker, task, "crash", message.message)
            case Surveyed():
                self.cases += message.cases
                self.untimed += message.untimed
                worker.task, worker.doing = replace(task, subject=task.subject.without(message.load)), None
            case Done():
                worker.task, worker.has_started = None, True
                worker.compiled += [] if task.is_timed else [task]

    def _listen(self) -> None:
        busy = [(worker, worker.task) for worker in self.workers if worker.task]
        ready = wait([worker.connection for worker, _ in busy], timeout=1) if busy else []
        for worker, task in busy:
            if worker.connection in ready:
                self._hear(worker, task)
            elif time.monotonic() > worker.heard_at + self.patience_s:
                self._replace(worker, task, "timeout", f"no answer in {self.patience_s:g} s")

    def compile(self, tasks: Sequence[Task]) -> None:
        pending, total = list(tasks), _count(tasks)
        while pending or any(worker.task for worker in self.workers):
            for worker in self.workers:
                if pending and not worker.task:
                    worker.give(pending.pop(0))
            self.progress("compiling", _count([task for own in self.workers for task in own.compiled]), total)
            self._listen()

    def time(self) -> None:
        turns = [(worker, task) for worker in self.workers for task in worker.compiled]
        done, total = 0, _count([task for _, task in turns])
        for worker, task in turns:
            self.progress("timing", done, total)
            worker.give(replace(task, is_timed=True))
            while worker.task:
                self._listen()
            done += len(task.subject.loads)


def _count(tasks: Sequence[Task]) -> int:
    return sum(len(task.subject.loads) for task in tasks)


@contextlib.contextmanager
def working(crew: Crew, count: int, device: str, logs: Path) -> Iterator[None]:
    try:
        for number in range(count):
            crew.workers.append(Worker(device, logs / f"worker-{number}.log"))
        yield
    finally:
        for worker in crew.workers:
            worker.stop()
