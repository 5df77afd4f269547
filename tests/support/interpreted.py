"""Runs a script or a function under Triton's interpreter, which has to be on before any kernel is defined.

Run as `python -m support.interpreted SCRIPT.py` or `python -m support.interpreted MODULE:FUNCTION`.
"""

import os
import pkgutil
import runpy
import subprocess
import sys
from pathlib import Path

import torch

from kernelproof.judge.worker import interpreter
from support.forking import Fork


def _environment(path, more):
    paths = filter(None, [str(Path(__file__).parents[1]), *map(str, path), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"} | more


def run_python(*arguments, path=(), **environment):
    command = [sys.executable, *map(str, arguments)]
    finished = subprocess.run(command, env=_environment(path, environment), capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-3000:]
    return finished.stdout


def run_on_the_cpu(module, *arguments, sglang=None, path=(), **environment):
    """As `python -m` with Triton's interpreter on, but sooner. Gives all that it printed."""
    environment = _environment(sglang or path, environment | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"})
    fork = Fork(["-m", module, *arguments], environment, sglang=sglang)
    with fork.stdin, fork.stdout:
        printed = fork.stdout.read().decode()
    fork.process.join()
    assert fork.returncode == 0, printed[-3000:]
    return printed


def interpret_for_a_server():
    """Turns the interpreter on, and gives the experts half as many programs, since each one costs it time.

    Their widths are padded to multiples of 512, so tiles of that many rows still cover them.
    """
    interpreter.enable()
    from muse_kernels.moe import heuristics

    heuristics.INTERPRETED_ROWS = 512


def run_interpreted(target):
    return run_on_the_cpu("support.interpreted", target)


if __name__ == "__main__":
    interpreter.enable()
    torch.set_num_threads(1)
    if sys.argv[1].endswith(".py"):
        runpy.run_path(sys.argv[1], run_name="__main__")
    else:
        pkgutil.resolve_name(sys.argv[1])(torch.device("cpu"))
