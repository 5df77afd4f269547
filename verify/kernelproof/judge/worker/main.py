"""The process that runs a submission: `python -m kernelproof.judge.worker.main CHANNEL_FD`, with its job on stdin."""

import contextlib
import ctypes
import os
import pkgutil
import signal
import sys
import traceback
from pathlib import Path

import torch

from kernelproof.boards.problem import NotInstalled
from kernelproof.errors import InputError
from kernelproof.judge.guards.violation import Violation
from kernelproof.judge.messages import Event, Finished, Job, Raised, Unusable
from kernelproof.judge.worker.session import Session
from kernelproof.records.base import FailureKind

PR_SET_PDEATHSIG = 1


def _describe(error: BaseException, job: Job) -> Raised:
    if isinstance(error, Violation):
        return Raised(kind="invalid", message=str(error), rule=error.rule)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) in job.sources]
    while error.__cause__ and type(error).__name__ in ("CompilationError", "InterpreterError"):
        error = error.__cause__  # Triton wraps the cause in a listing of each calling kernel
    text = str(getattr(error, "error_message", None) or error).strip().partition("\n")[0]
    exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in text
    kind: FailureKind = "out of memory" if exhausted else "error"
    file = f"{Path(frames[-1].filename).name}, " if frames and len(job.sources) > 1 else ""
    place = f" ({file}line {frames[-1].lineno})" if frames else ""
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
            session = Session(job, send)  # first, because it may switch Triton to its interpreter
            pkgutil.resolve_name(job.task)(session)
            send(Finished())
        except (InputError, NotInstalled) as error:
            send(Unusable(message=str(error)))
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            send(_describe(error, job))


if __name__ == "__main__":
    main(*sys.argv[1:])
