"""The inputs."""

import torch

from kernelproof.plugin.board import Work
from kernelproof.plugin.problem import Data, Draws
from kernelproof.shipped.int4_linear_silu import cases, starter
from kernelproof.shipped.pipelines.board import Params
from kernelproof.shipped.pipelines.problem import INT4_RMS, Pipeline, between

ECHO = 0.98


class Int4Linear(Pipeline):
    reference = staticmethod(starter.kernel_fn)
    activations = ("x",)

    def inputs(self, draws: Draws, params: Params) -> Data:
        m, k, n, group = (params[size] for size in ("m", "k", "n", "group"))
        x, bias = draws.normal(m, k).bfloat16(), 0.1 * draws.normal(n)
        packed = draws.integers(0, 256, n, -(-k // 2), dtype=torch.uint8)
        scales = between(draws, 0.5, 1.5, n, -(-k // group)) / (INT4_RMS * k**0.5)
        if params.get("varied"):
            scales *= 2 ** between(draws, -4, 4, *scales.shape)
        if params.get("delicate"):
            for tensor, factor in ((x, -ECHO), (packed, 1), (scales, 1)):
                first, second = tensor.chunk(2, dim=1)
                second.copy_(first * factor)
            bias *= 1 - ECHO  # or it would hide the sums
        return {"x": x, "packed": packed, "scales": scales, "bias": bias.bfloat16(), "group": group}

    def work(self, data: Data, params: Params) -> Work:
        return cases.work(params)


PROBLEM = Int4Linear
