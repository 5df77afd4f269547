"""A worker process, as its parent sees it."""

import contextlib
import os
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
from pydantic import ValidationError

from kernelproof.judge.guards.violation import Violation
from kernelproof.judge.messages import EVENT, JUDGING, Event, Job

POLL_S = 0.2
KEPT_OUTPUT_BYTES = 1 << 20
MOST_OUTPUT_BYTES = 256 << 20
LONGEST_MESSAGE_BYTES = 16 << 20
MARK = "KERNELPROOF_WORKER"  # in the environment, where it passes to whatever the worker starts
# Or glibc gives the judge's large temporaries back, and whichever side allocates next is timed faulting pages in.
KEEPS_FREED_MEMORY = f"glibc.malloc.trim_threshold={1 << 32}:glibc.malloc.mmap_max=0"
STOPPING = threading.Event()  # Ctrl-C, for the threads that do not get it


class WorkerDied(Exception):
    pass


class OutputFlood(Exception):
    pass


class WorkerProcess:
    def __init__(self, process: subprocess.Popen[bytes], channel: int, password: bytes) -> None:
        assert process.stdout
        self.process, self.channel, self.password = process, channel, password
        self.output_pipe, self.open_pipes = process.stdout.fileno(), [channel, process.stdout.fileno()]
        self.unread, self.output, self.printed_bytes = b"", bytearray(), 0

    def go_ahead(self) -> None:
        """A judging worker builds the baseline at once, but waits for this before it runs the submission."""
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()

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

    def next_event(self, deadline: float) -> Event:
        while b"\n" not in self.unread and len(self.unread) < LONGEST_MESSAGE_BYTES:
            if STOPPING.is_set():
                raise KeyboardInterrupt
            if time.monotonic() > deadline:
                raise TimeoutError
            if self.printed_bytes > MOST_OUTPUT_BYTES:
                raise OutputFlood(f"the worker printed more than {MOST_OUTPUT_BYTES >> 20} MiB")
            has_ended = self.process.poll() is not None  # asked first, so that its last words are still read
            if not self.read(0 if has_ended else POLL_S) and has_ended:
                raise WorkerDied(self._cause_of_death())
        line, _, self.unread = self.unread.partition(b"\n")
        if not line.startswith(self.password):
            raise Violation("channel", "it wrote to the judge's own channel")
        try:
            return EVENT.validate_json(line.removeprefix(self.password))
        except ValidationError:
            raise WorkerDied("the worker sent a malformed message") from None

    def _cause_of_death(self) -> str:
        status = self.process.returncode
        if status >= 0:
            return f"the worker exited with status {status} before it had finished"
        hint = ", as happens when the machine runs out of memory" if status == -signal.SIGKILL else ""
        return f"the worker was killed by signal {-status} ({signal.strsignal(-status)}){hint}"


def kill_group(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _kill_all(process: subprocess.Popen[bytes], mark: str) -> None:
    kill_group(process)
    for other in psutil.process_iter():  # those that have left the group
        with contextlib.suppress(psutil.Error):
            if other.environ().get(MARK) == mark:
                other.kill()


@contextlib.contextmanager
def start_worker(job: Job, first_on_path: Path | None = None) -> Iterator[WorkerProcess]:
    """On leaving, the worker and everything that it started are killed."""
    environment = dict(os.environ, PYTHONUNBUFFERED="1", **{MARK: secrets.token_hex(8)})
    if first_on_path:
        paths = [str(first_on_path.resolve()), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if job.on_cpu and job.scored:
        environment["GLIBC_TUNABLES"] = KEEPS_FREED_MEMORY
    if job.gpu is not None:
        environment["CUDA_VISIBLE_DEVICES"] = job.gpu
    (ours, theirs), password = os.pipe(), secrets.token_hex(16).encode()
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "kernelproof.judge.worker.main", str(theirs)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        pass_fds=[theirs],
        env=environment,
        start_new_session=True,
    )
    os.close(theirs)
    worker = WorkerProcess(process, ours, password)
    try:
        assert process.stdin
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(b"%s\n%s\n" % (password, job.model_dump_json().encode()))
            process.stdin.flush()
        if job.task != JUDGING:
            worker.go_ahead()
        yield worker
    finally:
        _kill_all(process, environment[MARK])
        worker.read(0)
        worker.go_ahead()
        assert process.stdout
        process.stdout.close()
        os.close(ours)
