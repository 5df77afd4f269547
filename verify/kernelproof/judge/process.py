"""A worker process, as its parent sees it."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from kernelproof.judge.messages import EVENT, Event, Job

POLL_S = 0.2
LOG = "output.log"


class WorkerDied(Exception):
    pass


class WorkerProcess:
    def __init__(self, process: subprocess.Popen[bytes], channel: int) -> None:
        self.process, self.channel = process, channel
        self.unread = b""

    def go_ahead(self) -> None:
        """A judging worker builds the baseline at once, but waits for this before it runs the submission."""
        assert self.process.stdin
        self.process.stdin.close()

    def next_event(self, deadline: float) -> Event:
        while b"\n" not in self.unread:
            if time.monotonic() > deadline:
                raise TimeoutError
            has_ended = self.process.poll() is not None  # asked first, so that its last words are still read
            if select.select([self.channel], [], [], POLL_S)[0] and (chunk := os.read(self.channel, 1 << 16)):
                self.unread += chunk
            elif has_ended:
                raise WorkerDied(self._cause_of_death())
            else:
                time.sleep(0.01)  # a closed channel is always readable
        line, _, self.unread = self.unread.partition(b"\n")
        try:
            return EVENT.validate_json(line)
        except ValidationError:
            raise WorkerDied("the worker sent a malformed message") from None

    def _cause_of_death(self) -> str:
        status = self.process.returncode
        if status >= 0:
            return f"the worker exited with status {status} before it had finished"
        hint = ", as happens when the machine runs out of memory" if status == -signal.SIGKILL else ""
        return f"the worker was killed by signal {-status} ({signal.strsignal(-status)}){hint}"


@contextlib.contextmanager
def start_worker(job: Job, folder: Path, first_on_path: Path | None = None) -> Iterator[WorkerProcess]:
    """On leaving, the worker and everything that it started are killed."""
    job_file = folder / "job.json"
    job_file.write_text(job.model_dump_json())
    environment = dict(os.environ, PYTHONUNBUFFERED="1")
    if first_on_path:
        paths = [str(first_on_path.resolve()), environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    ours, theirs = os.pipe()
    with (folder / LOG).open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "kernelproof.judge.worker", str(job_file), str(theirs)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[theirs],
            env=environment,
            start_new_session=True,
        )
    os.close(theirs)
    worker = WorkerProcess(process, ours)
    try:
        if job.task != "judge":
            worker.go_ahead()
        yield worker
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        worker.go_ahead()
        os.close(ours)
