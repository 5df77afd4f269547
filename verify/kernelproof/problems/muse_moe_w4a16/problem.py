"""The MoE board, as the judge sees it."""

import functools
from collections.abc import Callable

import torch

from kernelproof.problems import nvfp4, sglang_kernels
from kernelproof.problems.board import Case
from kernelproof.problems.muse_moe_w4a16.baseline import FusedExperts, MarlinExperts
from kernelproof.problems.muse_moe_w4a16.cases import WIDTH, expert_work
from kernelproof.problems.muse_moe_w4a16.inputs import WEIGHT_SEED, make_inputs, make_weights
from kernelproof.problems.muse_moe_w4a16.reference import Experts, check, count_local
from kernelproof.problems.problem import Data, Rival, Setting, Trial


def _call(experts: Callable[..., torch.Tensor], data: Data) -> torch.Tensor:
    return experts(data["hidden_states"], data["topk_ids"], data["topk_weights"])


class MixtureOfExperts:
    def __init__(self, setting: Setting) -> None:
        self.device, self.width = setting.device, WIDTH // 8 if setting.scaled_down else WIDTH
        self.weights = make_weights(self.device, self.width)
        self.reference = Experts(self.weights, self.weights["post_norm_w"])
        self.helpers = {"nvfp4": nvfp4}
        self.setup = {"weight_seed": WEIGHT_SEED}

    def draw(self, case: Case, seed: int) -> Trial:
        data = make_inputs(self.device, self.width, seed, **case.params)
        expected = functools.cache(lambda: _call(self.reference, data).bfloat16())
        needed = expert_work(case.params["bs"], *count_local(data["topk_ids"]))
        return Trial(data, needed, lambda _, output: check(expected(), output))

    def baseline(self) -> Rival:
        about = sglang_kernels.require()
        return Rival(about, functools.partial(_call, MarlinExperts(self.weights, self.weights["post_norm_w"])))

    def peer(self) -> Rival:
        about = sglang_kernels.require(sglang_kernels.PEER_VERSION)
        return Rival(about, functools.partial(_call, FusedExperts(self.weights, self.weights["post_norm_w"])))
