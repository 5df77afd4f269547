"""Times the seven pipelines' workloads on the GPU alone, as graphs on a cold L2, beside their floors on an H200."""

import importlib
import pkgutil
import statistics
from functools import partial

import torch

from kernelproof.judge.protocols.replay import Captured, ColdTimer
from kernelproof.judge.runner.compile_pool import compiling_in_parallel
from kernelproof.plugin.problem import Setting, Trial
from kernelproof.plugin.registry import find_board, shipped_boards

REPLAYS = 15


def workloads(name: str) -> list[Trial]:
    board = find_board(name)
    problem = pkgutil.resolve_name(board.problem)(Setting(torch.device("cuda"), seed=0))
    return [problem.draw(case, 0) for case in board.scored]


def solution(name: str, trial: Trial) -> object:
    return importlib.import_module(f"muse_kernels.boards.{name}").kernel_fn(trial.data)


def cell(name: str, trial: Trial, timer: ColdTimer, overhead_ns: float) -> str:
    captured = Captured(partial(solution, name, trial))
    time_ns = statistics.median(timer.replay_ns(captured) for _ in range(REPLAYS)) - overhead_ns
    is_right = all(check.holds for check in trial.check(trial.data, captured.answer))
    return f"{time_ns / 1000:.1f} / {trial.work.floor_ns / 1000:.2f}" if is_right else "wrong"


def main() -> None:
    names = [board.name for board in shipped_boards("pipelines") if not board.small_scored]
    trials, timer = {name: workloads(name) for name in names}, ColdTimer()
    with compiling_in_parallel():
        for name, own in trials.items():
            for trial in own:
                solution(name, trial)
    overhead_ns = timer.overhead().overhead_ns
    columns = [[cell(name, trial, timer, overhead_ns) for trial in own] for name, own in trials.items()]
    print("| Workload |", " | ".join(f"`{name}`" for name in trials), "|\n|" + " --: |" * (len(trials) + 1))
    for number, cells in enumerate(zip(*columns, strict=True), 1):
        print(f"| {number} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
