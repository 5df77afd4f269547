"""The inputs."""

import torch

from kernelproof.plugin.board import Work
from kernelproof.plugin.problem import Data, Draws, Rival
from kernelproof.shipped.pipelines.board import Params
from kernelproof.shipped.pipelines.peer import leave_uncompiled
from kernelproof.shipped.pipelines.problem import Pipeline, between, favouring_the_first
from kernelproof.shipped.variable_route_experts import cases, starter


def _edges(draws: Draws, params: Params) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, edges, experts = params["tokens"], params["edges"], params["experts"]
    if not params.get("skewed"):
        return draws.integers(0, tokens, edges), draws.integers(0, experts, edges)
    token_ids = draws.permutation(tokens)[draws.integers(0, tokens - tokens // 4, edges)]
    expert_ids = draws.permutation(experts)[favouring_the_first(draws, experts - 1, edges)]
    copies, originals = draws.permutation(edges)[: edges // 10 * 2].view(2, edges // 10)
    token_ids[copies], expert_ids[copies] = token_ids[originals], expert_ids[originals]
    return token_ids, expert_ids


class RoutedExperts(Pipeline):
    reference = staticmethod(starter.kernel_fn)
    outputs = (*cases.TABLES, "output")
    activations = ("tokens",)

    def inputs(self, draws: Draws, params: Params) -> Data:
        width, outputs, experts = params["width"], params["outputs"], params["experts"]
        token_ids, expert_ids = _edges(draws, params)
        return {
            "tokens": draws.normal(params["tokens"], width).bfloat16(),
            "token_ids": token_ids.int(),
            "expert_ids": expert_ids.int(),
            "edge_weights": between(draws, 0.1, 1, params["edges"]),
            "weight": (draws.normal(experts, width, outputs) / width**0.5).bfloat16(),
            "bias": 0.1 * draws.normal(experts, outputs),
        }

    def work(self, data: Data, params: Params) -> Work:
        tokens, experts = data["token_ids"], data["expert_ids"]
        return cases.work(
            params, *(len(ids.unique()) for ids in (tokens, experts, tokens * params["experts"] + experts))
        )

    def peer(self) -> Rival:
        leave_uncompiled(starter, "run_experts")
        return super().peer()


PROBLEM = RoutedExperts
