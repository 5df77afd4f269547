"""Confines a worker whose board is not installed, before any of that board's code has run.

A runner obeys its worker, so each is confined first. Otherwise the board could leave the sandbox through one.
"""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import torch

from kernelproof.judge.messages import Job, Send, Site, Started
from kernelproof.judge.runner import startup
from kernelproof.judge.runner.main import Spare
from kernelproof.judge.worker.remote import Remote
from kernelproof.shipped.challenge import sglang_kernels

LAST_GPU_FILE = "/dev/nvidia-uvm"


def _after(spare: Spare, request: Callable[..., Any], *arguments: Any) -> Spare:
    remote = Remote(spare, torch.device("cpu"), contextlib.nullcontext)  # the GPU's threads must not start yet
    remote.start(request, *arguments)
    remote.reply()
    return spare


def _make_the_gpus_files() -> None:
    """After a boot, the first use of CUDA makes them, with rights that a confined process has given up."""
    if not (child := os.fork()):
        try:
            torch.cuda.is_available()
        finally:
            os._exit(0)
    os.waitpid(child, 0)


def enclose(job: Job, site: Site, spares: list[Spare], send: Send) -> list[Spare]:
    """Gives the spares back, each kept for the one implementation whose sandbox it is in."""
    if not (job.on_cpu or os.path.exists(LAST_GPU_FILE)):
        _make_the_gpus_files()
    unused, enclosed = iter(spares), []
    builds = sglang_kernels.builds_folder()
    for entrant in job.entrants:
        for _ in range(job.runners_of_an_entrant):
            spare = _after(next(unused), startup.enter_sandbox, entrant, job.on_cpu, builds)
            enclosed.append(spare._replace(kept_for=entrant.scratch))
    enclosed += [
        _after(spare, startup.enter_site, site, job.on_cpu)._replace(kept_for=site.scratch) for spare in unused
    ]
    startup.settle_in(site, job.on_cpu, [spare.pid for spare in enclosed])
    send(Started(pid=os.getpid(), memory_limit_bytes=site.confinement.memory_limit_bytes))
    return enclosed
