"""`Linear`, as it is by default, beside cuBLAS."""

from functools import cache, partial

import torch
import torch.nn.functional as F

import muse_kernels
from kernelproof.judge.audits.survey.operators.comparison import Comparison, compare_rows, sampled_rows
from kernelproof.judge.audits.survey.subjects import Load, Subject
from kernelproof.plugin.board import Work
from kernelproof.plugin.problem import Draws

TOLERANCE = 0.01


class Linear:
    def __init__(self, subject: Subject, device: torch.device, seed: int) -> None:
        n, k = subject.sizes["n"], subject.sizes["k"]
        self.weight = weight = Draws(seed, device).normal(n, k).div_(k**0.5).bfloat16()
        self.module = cache(lambda: muse_kernels.Linear(weight))

    def draw(self, load: Load, seed: int) -> Comparison:
        (n, k), tokens, weight = self.weight.shape, load.tokens, self.weight
        x = Draws(seed, weight.device).normal(tokens, k).bfloat16()
        expected = cache(lambda: F.linear(x[sampled_rows(tokens, x.device)].float(), weight.float()).bfloat16())
        return Comparison(
            work=Work(bytes=2 * (n * k + tokens * (n + k)), flops=2 * tokens * n * k),
            ours=lambda: partial(self.module(), x),
            peers={"cuBLAS": lambda: partial(F.linear, x, weight)},
            check=lambda output: compare_rows(output, tokens, expected(), TOLERANCE),
        )
