"""A survey's worker: `python -m` this, with the descriptor of its connection to the host, and a device."""

import faulthandler
import gc
import os
import sys
import time
import traceback
from multiprocessing.connection import Connection

import torch

from kernelproof.errors import InputError
from kernelproof.judge.audits.survey.messages import Done, Dying, Task, described
from kernelproof.judge.worker import interpreter
from kernelproof.plugin.board import HOPPER


def _device(kind: str) -> torch.device:
    if kind == "cpu":
        interpreter.enable()
        return torch.device("cpu")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != HOPPER:
        raise InputError(f"torch {torch.__version__} sees no Hopper GPU")
    return torch.zeros(1, device="cuda").device  # so that the host can count on every worker being on the GPU


def serve(connection: Connection, kind: str) -> None:
    device = _device(kind)
    from kernelproof.judge.audits.survey.session import Session  # once the interpreter is on, if it is to be

    session = Session(device, connection.send)
    connection.send(session.machine)
    while True:
        gc.freeze()  # what torch and the compilers keep, which each collection would walk again
        task: Task = connection.recv()
        started_at, step = time.monotonic(), session.time if task.is_timed else session.compile
        step(task)
        gc.collect()  # the subject's weights, whose memory the next worker needs
        torch.cuda.empty_cache()
        print(f"{step.__name__} {task.subject.operator} {task.subject.title}: {time.monotonic() - started_at:.1f} s")
        connection.send(Done())


def main() -> None:
    faulthandler.enable()
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    connection = Connection(descriptor)
    try:
        serve(connection, sys.argv[2])
    except Exception as error:
        traceback.print_exc()
        connection.send(Dying(described(error)))


if __name__ == "__main__":
    main()
