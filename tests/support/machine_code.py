"""Prints a digest of the machine code of every kernel that the boards and a server's prefill launch.

Run `python -m support.machine_code` in `tests/` before and after a change that should alter no instruction.
"""

import hashlib
import importlib
import re

import torch
import triton

from kernelproof.judge.runner.compile_pool import compiling_in_parallel
from support.empty_cases import arguments
from support.served_kernels import LIBRARY, prefill
from support.sm90 import compiling
from support.suites import BOARDS


def digest(launch):
    """Of the encoded instructions and the launch's shape. Names and line numbers are left out."""
    encodings = re.findall(r"/\* (0x\w{16}) \*/", launch.sass())
    assert encodings
    metadata = launch.compiled.metadata
    return hashlib.sha256(repr((encodings, launch.grid, metadata.num_warps, metadata.shared)).encode()).hexdigest()[:12]


def calls():
    for name, board in BOARDS.items():
        kernel_fn = importlib.import_module(f"muse_kernels.boards.{name}").kernel_fn
        for case in board.scored:
            yield f"{name}, {case.name}", kernel_fn, arguments(name, LIBRARY, case.params)
    yield "prefill", prefill, ()


if __name__ == "__main__":
    print("Triton", triton.__version__)
    torch.mm = lambda *_, out: out
    with compiling(lambda _: None), compiling_in_parallel():
        for _, function, own in calls():
            function(*own)
    digests = {}
    for label, function, own in calls():
        with compiling((launches := []).append):
            function(*own)
        for launch in launches:
            if (key := (launch.compiled.hash, launch.grid)) not in digests:
                digests[key] = digest(launch)
        print(f"{label}:", *(digests[launch.compiled.hash, launch.grid] for launch in launches))
