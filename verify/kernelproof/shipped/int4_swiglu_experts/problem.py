"""The inputs."""

import torch

from kernelproof.plugin.board import Work
from kernelproof.plugin.problem import Data, Draws, Rival
from kernelproof.shipped.int4_swiglu_experts import cases, starter
from kernelproof.shipped.pipelines.board import Params
from kernelproof.shipped.pipelines.peer import leave_uncompiled
from kernelproof.shipped.pipelines.problem import INT4_RMS, Pipeline, between, favouring_the_first


def _expert_ids(draws: Draws, params: Params) -> torch.Tensor:
    shape, experts, skew = (params["tokens"], params["top_k"]), params["experts"], params.get("skew")
    if skew == "one favourite":
        ranks = favouring_the_first(draws, experts, *shape)
    else:
        ranks = draws.integers(0, 2 if skew else experts, *shape)
    return draws.permutation(experts)[ranks].int()


class Int4Experts(Pipeline):
    reference = staticmethod(starter.kernel_fn)
    outputs = ("output", "offsets", "order")
    activations = ("tokens",)

    def inputs(self, draws: Draws, params: Params) -> Data:
        tokens, width, inner, experts = (params[size] for size in ("tokens", "width", "inner", "experts"))
        data = {
            "tokens": draws.normal(tokens, width).bfloat16(),
            "expert_ids": _expert_ids(draws, params),
            "route_weights": draws.normal(tokens, params["top_k"]).softmax(dim=1),
        }
        for name, n, k, gain in (("gate", inner, width, 1), ("up", inner, width, 1), ("down", width, inner, 2)):
            data[name] = draws.integers(0, 256, experts, n, k // 2, dtype=torch.uint8)
            data[f"{name}_scales"] = between(draws, 0.5, 1.5, experts, n, k // cases.GROUP) * gain / (INT4_RMS * k**0.5)
        return data

    def work(self, data: Data, params: Params) -> Work:
        return cases.work(params, len(data["expert_ids"].unique()))

    def peer(self) -> Rival:
        leave_uncompiled(starter, "run_experts")
        return super().peer()


PROBLEM = Int4Experts
