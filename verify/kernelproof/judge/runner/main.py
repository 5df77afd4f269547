"""A runner's life: the worker forks it before it knows its job, and it then serves one request after another."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple, NoReturn

from kernelproof.judge.link.faults import cause_of
from kernelproof.judge.link.replies import Done, Stopped
from kernelproof.judge.link.tensors import unpickled
from kernelproof.judge.runner.state import Runner

PR_SET_PDEATHSIG = 1


class Spare(NamedTuple):
    """A runner that has been given nothing to do yet."""

    pid: int  # and its process group
    connection: Connection
    kept_for: Path | None = None  # the scratch space of the implementation whose sandbox it has entered already


def volunteer_to_die() -> None:
    """With the parent, even if that is killed outright, and before it if the machine runs out of memory."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")


def _serve(connection: Connection) -> NoReturn:
    runner = Runner(connection)
    try:
        while True:
            function, arguments = unpickled(connection.recv_bytes(), runner.blocks)
            runner.reply(Done(value=function(runner, *arguments), loaded=runner.loaded()))
    except BaseException as error:
        if not (isinstance(error, EOFError) and connection.poll()):  # which is the worker hanging up
            cause = cause_of(error, runner.sources, runner.is_sandboxed)
            runner.reply(Stopped(cause=cause, loaded=runner.loaded()))
    finally:
        os._exit(1)


def _keep_only(connection: Connection) -> None:
    """The worker's job, its channel to the parent and its other runners are none of this one's business."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.closerange(3, connection.fileno())
    os.closerange(connection.fileno() + 1, os.sysconf("SC_OPEN_MAX"))


def fork_spares(count: int) -> list[Spare]:
    """Call it before the job is read and before the GPU is used. A fork saves each runner the import of torch."""
    spares = []
    for _ in range(count):
        ours, theirs = multiprocessing.Pipe()
        if not (pid := os.fork()):
            volunteer_to_die()
            _keep_only(theirs)
            _serve(theirs)
        os.setpgid(pid, pid)
        theirs.close()
        spares.append(Spare(pid, ours))
    return spares
