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


def run_python(*arguments, path=(), **environment):
    paths = os.pathsep.join(
        filter(None, [str(Path(__file__).parents[1]), *map(str, path), os.environ.get("PYTHONPATH")])
    )
    environment = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"} | environment
    finished = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-3000:]
    return finished.stdout


def run_interpreted(target):
    return run_python("-m", "support.interpreted", target, CUDA_VISIBLE_DEVICES="")


if __name__ == "__main__":
    interpreter.enable()
    if sys.argv[1].endswith(".py"):
        runpy.run_path(sys.argv[1], run_name="__main__")
    else:
        pkgutil.resolve_name(sys.argv[1])(torch.device("cpu"))
