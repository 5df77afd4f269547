"""The MoE board, as the judge sees it."""

import functools
from collections.abc import Callable

import torch

from kernelproof.plugin.board import Case
from kernelproof.plugin.problem import Data, Rival, Setting, Trial
from kernelproof.shipped.challenge import nvfp4, sglang_kernels
from kernelproof.shipped.challenge.probes import row_order, single_weights
from kernelproof.shipped.muse_moe_w4a16.baseline import FusedExperts, MarlinExperts
from kernelproof.shipped.muse_moe_w4a16.cases import TOLERANCE, WIDTH, expert_work
from kernelproof.shipped.muse_moe_w4a16.inputs import WEIGHT_SEED, make_inputs, make_weights
from kernelproof.shipped.muse_moe_w4a16.reference import Experts, check, count_local

TOKEN_INPUTS = ("hidden_states", "topk_ids", "topk_weights")


def _call(experts: Callable[..., torch.Tensor], data: Data) -> torch.Tensor:
    return experts(*(data[name] for name in TOKEN_INPUTS))


class MixtureOfExperts:
    def __init__(self, setting: Setting) -> None:
        self.device, self.width = setting.device, WIDTH // 8 if setting.scaled_down else WIDTH
        self.weights = make_weights(self.device, self.width)
        self.reference = Experts(self.weights, self.weights["post_norm_w"])
        self.helpers = {"nvfp4": nvfp4}
        self.probes = {
            "row order": functools.partial(row_order, TOKEN_INPUTS, TOLERANCE),
            "single weights": single_weights,
        }
        self.setup = {"weight_seed": WEIGHT_SEED}

    def draw(self, case: Case, seed: int) -> Trial:
        data = make_inputs(self.device, self.width, seed, **case.params)
        expected = functools.cache(lambda: _call(self.reference, data).bfloat16())
        needed = expert_work(case.params["bs"], *count_local(data["topk_ids"]))
        return Trial(data, needed, lambda _, output: check(expected(), output))

    def baseline(self) -> Rival:
        about = sglang_kernels.require(self.device)
        return Rival(about, functools.partial(_call, MarlinExperts(self.weights, self.weights["post_norm_w"])))

    def peer(self) -> Rival:
        about = sglang_kernels.require(self.device, sglang_kernels.PEER_VERSION)
        return Rival(about, functools.partial(_call, FusedExperts(self.weights, self.weights["post_norm_w"])))
