"""The inputs."""

import torch

from kernelproof.plugin.board import Work
from kernelproof.plugin.problem import Data, Draws
from kernelproof.shipped.gated_causal_conv import cases, starter
from kernelproof.shipped.pipelines.board import Params
from kernelproof.shipped.pipelines.problem import Pipeline


class GatedConv(Pipeline):
    reference = staticmethod(starter.kernel_fn)
    activations = ("x", "gate", "residual")

    def inputs(self, draws: Draws, params: Params) -> Data:
        batch, steps, width, outputs, taps = (params[size] for size in ("batch", "steps", "width", "outputs", "taps"))
        x, gate, residual = (
            draws.normal(batch, steps + params.get("spare_steps", 0), size).bfloat16()[:, :steps]
            for size in (width, width, outputs)
        )
        gate[..., draws.permutation(width)[: round(width * params.get("closed_gates", 0))]] = 0
        lengths = draws.integers(1, steps + 1, batch, dtype=torch.int32)
        lengths[0] = steps
        return {
            "x": x,
            "taps": (draws.normal(width, taps) / taps**0.5).bfloat16(),
            "bias": (0.1 * params.get("bias_factor", 1) * draws.normal(width)).bfloat16(),
            "gate": gate,
            "projection": (2 * draws.normal(width, outputs) / width**0.5).bfloat16(),  # SiLU halves its input's size
            "residual": residual,
            "lengths": lengths,
        }

    def work(self, data: Data, params: Params) -> Work:
        return cases.work(params, int(data["lengths"].sum()))


PROBLEM = GatedConv
