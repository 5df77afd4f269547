"""Times `Linear` at the sizes of two other open models, with random weights, on a cold L2. Needs a Hopper GPU."""

import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from kernelproof.judge.protocols.replay import Captured, ColdTimer
from muse_kernels import Linear

BATCHES, REPLAYS = (1, 16, 32), 30
MATRICES = {
    "gpt-oss-120b": {"QKV": (5120, 2880), "Output": (2880, 4096)},
    "Qwen3-30B-A3B": {"QKV": (5120, 2048), "Output": (2048, 4096)},
}


def microseconds(call: Callable[[], object]) -> float:
    captured = Captured(call)
    return (statistics.median(TIMER.replay_ns(captured) for _ in range(REPLAYS)) - TIMER.overhead().overhead_ns) / 1000


def linear_cells(n: int, k: int) -> list[str]:
    weight = (torch.randn(n, k, device="cuda") / k**0.5).bfloat16()
    layer, cells = Linear(weight), []
    for x in (torch.randn(batch, k, device="cuda").bfloat16() for batch in BATCHES):
        ours, cublas = microseconds(partial(layer, x)), microseconds(partial(F.linear, x, weight))
        cells.append(f"{ours:.1f} us, {cublas / ours:.2f}x cuBLAS")
    return cells


TIMER = ColdTimer()
print("| Model | Matrix |", *(f"Batch {batch} |" for batch in BATCHES))
print("| --- | --- |" + " --: |" * len(BATCHES))
for model, matrices in MATRICES.items():
    for name, (n, k) in matrices.items():
        print(f"| {model} | {name}, {n} x {k} | {' | '.join(linear_cells(n, k))} |", flush=True)
