"""Calls every public module and function under `TRITON_INTERPRET=1`, without the judge's repairs to the interpreter."""

import functools

import pytest
import torch

from kernelproof.plugin.registry import find_board
from muse_kernels import paged_gqa
from support import gqa, modules, pipelines
from support.solutions import problem_of
from support.suites import PIPELINES

if __name__ == "__main__":
    cpu = torch.device("cpu")
    calls = [functools.partial(module, *inputs, **tables) for module, inputs, tables in modules.small_calls(cpu)]
    inputs, tables = gqa.draw_step(cpu, [5], 1, 2, 1, 32)
    calls.append(functools.partial(paged_gqa, *inputs, **tables))
    for name in PIPELINES:
        data = problem_of(name).draw(find_board(name).small[0], seed=0).data
        calls.append(functools.partial(pipelines.call, name, data))
    for call in calls:
        with pytest.raises(RuntimeError, match=r"^TRITON_INTERPRET is set, and Triton's interpreter gets BF16 wrong"):
            call()
    print(len(calls), "calls are refused")
