"""SGLang's projections. On an H200 its BF16 dispatch ends in `F.linear`, which is cuBLAS."""

import torch
import torch.nn.functional as F

from kernelproof.plugin.problem import Data, Weights
from kernelproof.shipped.muse_bf16_proj.cases import SMALL_BATCH


class Router:
    """FP32 for small batches; above them, two BF16 products with the weight's high and low halves."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.weight = weight
        high = weight.bfloat16()
        self.high, self.low = high.T.contiguous(), (weight - high.float()).bfloat16().T.contiguous()

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if len(x) <= SMALL_BATCH:
            return F.linear(x.float(), self.weight)
        logits = torch.mm(x, self.high, out_dtype=torch.float32)
        return logits.add_(torch.mm(x, self.low, out_dtype=torch.float32))


class CublasProjections:
    def __init__(self, weights: Weights) -> None:
        self.weights, self.router = weights, Router(weights["router"])

    def __call__(self, data: Data) -> torch.Tensor:
        layer, n = data["config"]["layer"], data["config"]["n"]
        return self.router(data["x"]) if layer == "router" else F.linear(data["x"], self.weights[layer][:n])
