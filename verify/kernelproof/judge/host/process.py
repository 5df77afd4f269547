"""A worker process, as its parent sees it."""

import contextlib
import os
import pickle
import secrets
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from kernelproof.judge.failed import cause_of_death
from kernelproof.judge.messages import EVENT, Event, Job, Started
from kernelproof.judge.sandbox import usage
from kernelproof.judge.sandbox.environment import cleared_environment
from kernelproof.records.base import FailureKind

POLL_S = 0.2
ENDING_S = 10
KEPT_OUTPUT_BYTES = 1 << 20
MOST_OUTPUT_BYTES = 256 << 20
MARK = "KERNELPROOF_WORKER"  # in the environment, where it passes to whatever the worker starts
# Or glibc gives large temporaries back, and the next call is timed faulting their pages in again.
KEEPS_FREED_MEMORY = f"glibc.malloc.trim_threshold={1 << 32}:glibc.malloc.mmap_max=0"
STOPPING = threading.Event()  # Ctrl-C, for the threads that do not get it


class WorkerFailed(Exception):
    def __init__(self, kind: FailureKind, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class WorkerProcess:
    def __init__(self, process: subprocess.Popen[bytes], channel: int) -> None:
        assert process.stdout
        self.process, self.channel = process, channel
        self.open_pipes = [channel, process.stdout.fileno()]
        self.unread, self.output, self.printed_bytes = b"", bytearray(), 0
        self.memory_limits: dict[int, int | None] = {}  # by each runner's process group
        self.memory_checked_at = time.monotonic()

    def read(self, wait_s: float) -> bool:
        """Whether anything came, on the channel or as output."""
        ready = select.select(self.open_pipes, [], [], wait_s)[0]
        for pipe in ready:
            if not (chunk := os.read(pipe, 1 << 16)):
                self.open_pipes.remove(pipe)
            elif pipe == self.channel:
                self.unread += chunk
            else:
                self.output += chunk
                self.printed_bytes += len(chunk)
                del self.output[:-KEPT_OUTPUT_BYTES]
        return bool(ready)

    def _require_within_limits(self) -> None:
        if self.printed_bytes > MOST_OUTPUT_BYTES:
            raise WorkerFailed("flood", f"it printed more than {MOST_OUTPUT_BYTES >> 20} MiB")
        if time.monotonic() - self.memory_checked_at < POLL_S:
            return
        self.memory_checked_at = time.monotonic()
        for group, limit in self.memory_limits.items():
            if limit and usage.exceeds(group, limit):
                raise WorkerFailed("out of memory", f"it used more than its limit of {limit / 2**30:.1f} GiB")

    def next_event(self, deadline: float) -> Event:
        while b"\n" not in self.unread:
            if STOPPING.is_set():
                raise KeyboardInterrupt
            if time.monotonic() > deadline:
                raise TimeoutError
            self._require_within_limits()
            has_ended = self.process.poll() is not None  # asked first, so that its last words are still read
            if not self.read(0 if has_ended else POLL_S) and has_ended:
                raise WorkerFailed("crash", cause_of_death(self.process.returncode))
        line, _, self.unread = self.unread.partition(b"\n")
        if isinstance(event := EVENT.validate_json(line), Started):
            self.memory_limits[event.pid] = event.memory_limit_bytes
        return event


def kill_group(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _kill_all(process: subprocess.Popen[bytes], mark: str) -> None:
    """No confined process can leave the worker's session. One that is not confined is found by its environment."""
    doomed = []
    for other in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if other.pid != process.pid and (os.getsid(other.pid) == process.pid or other.environ().get(MARK) == mark):
                doomed.append(other)
                os.killpg(os.getpgid(other.pid), signal.SIGKILL)
    kill_group(process)
    _await_ends(doomed)


def _await_ends(processes: list[psutil.Process]) -> None:
    """The next run would count one that is still leaving the GPU as another process there."""
    deadline = time.monotonic() + ENDING_S
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while time.monotonic() < deadline and (
                process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
            ):
                time.sleep(0.01)


def _environment(job: Job, first_on_path: Path | None) -> dict[str, str]:
    environment = cleared_environment() | {"PYTHONUNBUFFERED": "1", MARK: secrets.token_hex(8)}
    if first_on_path:
        paths = [str(first_on_path.resolve()), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if job.on_cpu and job.scored:
        environment["GLIBC_TUNABLES"] = KEEPS_FREED_MEMORY
    if job.gpu is not None:
        environment["CUDA_VISIBLE_DEVICES"] = job.gpu
    return environment


@contextlib.contextmanager
def start_worker(job: Job, first_on_path: Path | None = None) -> Iterator[WorkerProcess]:
    """On leaving, the worker and everything that it started are killed."""
    environment, (ours, theirs) = _environment(job, first_on_path), os.pipe()
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "kernelproof.judge.worker.main", str(theirs), str(job.runners)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[theirs],
        env=environment,
        start_new_session=True,
    )
    os.close(theirs)
    worker = WorkerProcess(process, ours)
    try:
        assert process.stdin
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(pickle.dumps(job))
        yield worker
    finally:
        _kill_all(process, environment[MARK])
        worker.read(0)
        assert process.stdout
        process.stdout.close()
        os.close(ours)
