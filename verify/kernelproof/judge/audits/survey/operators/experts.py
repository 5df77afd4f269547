"""`Nvfp4Experts` on one rank, with the weights and the reference of the board of 4-bit experts."""

from collections.abc import Callable
from functools import cache, partial

import torch

import muse_kernels
from kernelproof.judge.audits.survey.operators.comparison import Call, Comparison, compare_rows, sampled_rows
from kernelproof.judge.audits.survey.operators.expert_peers import Marlin, humming_call
from kernelproof.judge.audits.survey.subjects import Load, Subject
from kernelproof.judge.audits.trained_scales import add_outlying_scale
from kernelproof.plugin.board import Work
from kernelproof.plugin.problem import Draws, Weights
from kernelproof.shipped.fp4_experts.cases import GPUS, TOLERANCE, Model
from kernelproof.shipped.fp4_experts.inputs import GPT_OSS_SWIGLU, PLAIN_SWIGLU, make_weights
from kernelproof.shipped.fp4_experts.peer import Humming, Routed
from kernelproof.shipped.fp4_experts.reference import Reference
from kernelproof.shipped.muse_moe_w4a16.inputs import draw_tokens

NAME = "share"  # by which the board's functions find the weights


def fp4_weight(weights: Weights, matrix: str) -> muse_kernels.Nvfp4Weight | muse_kernels.Mxfp4Weight:
    if f"{matrix}_gs" in weights:
        return muse_kernels.Nvfp4Weight(weights[matrix], weights[f"{matrix}_sf"], weights[f"{matrix}_gs"])
    return muse_kernels.Mxfp4Weight(weights[matrix], weights[f"{matrix}_sf"])


def _module(weights: Weights, model: Model, swiglu: dict[str, float]) -> torch.nn.Module:
    return muse_kernels.Nvfp4Experts(
        gate_up=fp4_weight(weights, f"{NAME}.w13"),
        down=fp4_weight(weights, f"{NAME}.w2"),
        gate_up_bias=weights.get(f"{NAME}.w13_bias"),
        down_bias=weights.get(f"{NAME}.w2_bias"),
        swiglu=muse_kernels.Swiglu(**swiglu),
        top_k=model.top_k,
    )


class RankOfExperts:
    """The routes and the checks, which are the same for every format of the weights."""

    swiglu: dict[str, float]
    reference: Reference
    module: Callable[[], torch.nn.Module]
    humming: Callable[[], Humming]

    def __init__(self, subject: Subject, device: torch.device) -> None:
        sizes = subject.sizes
        self.device, self.all_experts = device, sizes["total"]
        # The board's model has one of its experts in `GPUS` on this rank.
        self.model = Model(sizes["hidden"], sizes["inner"], GPUS * sizes["local"], sizes["top_k"], sizes["is_gpt_oss"])

    def _routed(self, load: Load, seed: int) -> tuple[Routed, torch.Tensor]:
        """Also every route's expert, on whichever rank. This rank is the one that gets the most routes."""
        model, local, dist = self.model, self.model.local_experts, "skewed" if load.is_uneven else "normal"
        draws = Draws(seed, self.device)
        x, ids, route_weights = draw_tokens(draws, load.tokens, model.hidden, self.all_experts, model.top_k, dist)
        ids = ((ids - local * (ids // local).flatten().bincount().argmax()) % self.all_experts).int()
        return Routed(x, ids.where(ids < local, -1), route_weights, self.all_experts), ids

    def _expected(self, routed: Routed) -> torch.Tensor:
        rows = sampled_rows(len(routed.x), self.device)
        data = {"hidden_states": routed.x[rows], "topk_ids": routed.ids[rows], "topk_weights": routed.weights[rows]}
        return self.reference(data | {"config": {"model": NAME, **self.swiglu}})

    def work(self, tokens: int, experts: int, routes: int) -> Work:
        return self.model.work(tokens, experts, routes)

    def peers(self, routed: Routed, all_ids: torch.Tensor) -> dict[str, Callable[[], Call]]:
        return {"Humming": lambda: humming_call(self.humming(), routed, all_ids)}

    def draw(self, load: Load, seed: int) -> Comparison:
        routed, all_ids = self._routed(load, seed)
        routes, expected = routed.ids[routed.ids >= 0], cache(partial(self._expected, routed))
        return Comparison(
            work=self.work(load.tokens, len(routes.unique()), len(routes)),
            ours=lambda: partial(self.module(), routed.x, routed.ids, routed.weights),
            peers=self.peers(routed, all_ids),
            check=lambda output: compare_rows(output, load.tokens, expected(), TOLERANCE),
        )


class Experts(RankOfExperts):
    def __init__(self, subject: Subject, device: torch.device, seed: int) -> None:
        super().__init__(subject, device)
        self.swiglu = GPT_OSS_SWIGLU if self.model.is_gpt_oss else PLAIN_SWIGLU
        weights = make_weights(device, {NAME: self.model})
        if not self.model.is_gpt_oss:
            for matrix in ("w13", "w2"):
                add_outlying_scale(weights[f"{NAME}.{matrix}_sf"])
        self.reference = Reference(weights)
        self.module = cache(partial(_module, weights, self.model, self.swiglu))
        self.humming = cache(partial(Humming, weights, NAME, self.model))
        self.marlin = cache(partial(Marlin, weights, NAME, self.model))

    def peers(self, routed: Routed, all_ids: torch.Tensor) -> dict[str, Callable[[], Call]]:
        return super().peers(routed, all_ids) | {"Marlin": lambda: self.marlin().call(routed)}
