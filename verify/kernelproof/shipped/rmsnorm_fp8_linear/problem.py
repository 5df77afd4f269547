"""The inputs."""

import torch

from kernelproof.plugin.board import Case, Work
from kernelproof.plugin.problem import Data, Draws, Trial, compare
from kernelproof.shipped.pipelines.board import TOLERANCE, Params
from kernelproof.shipped.pipelines.problem import Pipeline, between
from kernelproof.shipped.rmsnorm_fp8_linear import cases, starter

NUDGE = 2**-21  # a few FP32 roundings, by which two honest ways to compute a quotient differ
MOST_LEFT_TO_TIES = 0.7  # of the tolerance
MOST_DRAWS = 20
MANY_ROWS = 16


def _rounded_and_doubt(x: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Its quantised values, and the step between two of E4M3 wherever it lies midway between them."""
    codes, scale = starter.quantised(x, dim)
    up, down = ((x / scale * (1 + nudge)).to(torch.float8_e4m3fn).float() for nudge in (NUDGE, -NUDGE))
    return codes * scale, (up - down) * scale


def hangs_on_ties(data: Data) -> bool:
    """BF16 inputs often give exact ties. With few outputs, one of them can decide whether an honest solution passes."""
    x = data["x"].float()
    normed = torch.nn.functional.rms_norm(x, x.shape[1:], data["gamma"].float(), eps=1e-6)
    rows, row_doubts = _rounded_and_doubt(normed, 1)
    columns, column_doubts = _rounded_and_doubt(data["weight"].float(), 0)
    output = rows @ columns + data["bias"]
    doubt = (row_doubts.square() @ columns.square() + rows.square() @ column_doubts.square()).sqrt()
    return not all(check.holds for check in compare("output", output + doubt, output, MOST_LEFT_TO_TIES * TOLERANCE))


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

    def draw(self, case: Case, seed: int) -> Trial:
        """Draws again while the inputs hang on ties. A workload is checked as a whole, so many rows even out."""
        for attempt in range(MOST_DRAWS):
            trial = super().draw(case, seed + attempt)
            if (case.load and case.params["m"] >= MANY_ROWS) or not hangs_on_ties(trial.data):
                break
        return trial

    def work(self, data: Data, params: Params) -> Work:
        return cases.work(params)


PROBLEM = Fp8Linear
