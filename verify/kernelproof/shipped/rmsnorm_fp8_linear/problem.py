"""The inputs."""

from kernelproof.plugin.board import Work
from kernelproof.plugin.problem import Data, Draws
from kernelproof.shipped.pipelines.board import Params
from kernelproof.shipped.pipelines.problem import Pipeline, between
from kernelproof.shipped.rmsnorm_fp8_linear import cases, starter


class Fp8Linear(Pipeline):
    reference = staticmethod(starter.kernel_fn)
    activations = ("x",)

    def inputs(self, draws: Draws, params: Params) -> Data:
        m, k, n = params["m"], params["k"], params["n"]
        x, weight = draws.normal(m, k), draws.normal(k, n) / k**0.5
        if params.get("varied"):
            x *= 2 ** between(draws, -4, 4, m, 1)
            weight *= 2 ** between(draws, -4, 4, n)
        if params.get("delicate"):
            x *= 1e-3
            x[draws.integers(0, m, 1)] = weight[:, draws.integers(0, n, 1)] = 0
        data = {"x": x, "gamma": between(draws, 0.5, 1.5, k), "weight": weight, "bias": 0.1 * draws.normal(n)}
        return {name: tensor.bfloat16() for name, tensor in data.items()}

    def work(self, data: Data, params: Params) -> Work:
        return cases.work(params)


PROBLEM = Fp8Linear
