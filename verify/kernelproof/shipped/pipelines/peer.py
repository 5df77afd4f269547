"""The reference under `torch.compile`, with static shapes, in whichever of two modes is quicker for a workload.

`python -m kernelproof.shipped.pipelines.peer BOARD...` fills Inductor's cache for those boards on all cores.
"""

import multiprocessing
import pkgutil
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from types import ModuleType
from typing import Any

import torch

from kernelproof.plugin.board import Board
from kernelproof.plugin.problem import Data, Setting

Call = Callable[[Data], Any]
MODES = ("default", "reduce-overhead")
WARM_UP_CALLS, TRIAL_CALLS = 3, 20


def leave_uncompiled(module: ModuleType, function: str) -> None:
    """For a loop over the experts. Its shapes follow the routes, so it would compile again in every timed call."""
    setattr(module, function, torch.compiler.disable(getattr(module, function)))


class CompiledPeer:
    def __init__(self, reference: Call, device: torch.device) -> None:
        self.reference, self.device = reference, device
        self.workload: str | None = None
        self.compiled = reference

    def _seconds(self, call: Call, data: Data) -> float:
        times = []
        for _ in range(WARM_UP_CALLS + TRIAL_CALLS):
            start = time.perf_counter()
            call(data)
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times[WARM_UP_CALLS:])

    def __call__(self, workload: str, data: Data) -> Any:
        if workload != self.workload:
            modes = MODES if self.device.type == "cuda" else MODES[:1]  # the second adds only CUDA graphs
            torch.compiler.reset()  # or Dynamo would reach its limit of recompilations, and fall back to eager
            compiled = [torch.compile(self.reference, mode=mode, dynamic=False) for mode in modes]
            self.workload, self.compiled = workload, min(compiled, key=lambda call: self._seconds(call, data))
        return self.compiled(data)


def _board(name: str) -> Board:
    return pkgutil.resolve_name(f"kernelproof.shipped.{name}.cases:BOARD")


def _compile(job: tuple[str, int]) -> None:
    board, setting = _board(job[0]), Setting(torch.device("cuda"), seed=0)
    problem = pkgutil.resolve_name(board.problem)(setting)
    problem.peer().call(problem.draw(board.scored[job[1]], seed=0).data)


if __name__ == "__main__":
    jobs = [(name, index) for name in sys.argv[1:] for index in range(len(_board(name).scored))]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_compile, jobs))
