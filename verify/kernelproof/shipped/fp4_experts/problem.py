"""The board of 4-bit experts, as the judge sees it."""

import functools

import torch

from kernelproof.plugin.board import Case
from kernelproof.plugin.checks import compare
from kernelproof.plugin.problem import Data, Rival, Setting, Trial
from kernelproof.shipped.challenge import nvfp4, sglang_kernels
from kernelproof.shipped.challenge.probes import row_order, single_weights
from kernelproof.shipped.fp4_experts.baseline import marlin_experts, marlin_layer
from kernelproof.shipped.fp4_experts.cases import MODELS, TOLERANCE
from kernelproof.shipped.fp4_experts.inputs import WEIGHT_SEED, make_inputs, make_weights
from kernelproof.shipped.fp4_experts.peer import Humming, Routed
from kernelproof.shipped.fp4_experts.reference import Reference

TOKEN_INPUTS = ("hidden_states", "topk_ids", "topk_weights")


class Fp4Experts:
    def __init__(self, setting: Setting) -> None:
        self.device = setting.device
        self.models = {name: model.scaled_down() if setting.scaled_down else model for name, model in MODELS.items()}
        self.weights = make_weights(self.device, self.models)
        self.reference = Reference(self.weights)
        self.helpers = {"nvfp4": nvfp4}
        self.probes = {
            "row order": functools.partial(row_order, TOKEN_INPUTS, TOLERANCE),
            "single weights": single_weights,
        }
        self.setup = {"weight_seed": WEIGHT_SEED}

    def draw(self, case: Case, seed: int) -> Trial:
        model = self.models[case.params["model"]]
        data = make_inputs(self.device, model, seed, **case.params)
        routes, expected = data["topk_ids"][data["topk_ids"] >= 0], functools.cache(lambda: self.reference(data))
        needed = model.work(case.params["tokens"], len(routes.unique()), len(routes))
        return Trial(data, needed, lambda _, output: compare("output", output, expected(), TOLERANCE))

    def baseline(self) -> Rival:
        about = sglang_kernels.require(self.device)
        layers = {name: marlin_layer(self.weights, name, model) for name, model in self.models.items()}

        def call(data: Data) -> torch.Tensor:
            return marlin_experts(layers[name := data["config"]["model"]], self.models[name], data)

        return Rival(about, call)

    def peer(self) -> Rival:
        from kernelproof.shipped.fp4_experts.peer_routes import sorted_routes  # which needs Triton

        peers = {name: Humming(self.weights, name, model) for name, model in self.models.items()}

        def call(data: Data) -> torch.Tensor:
            peer = peers[data["config"]["model"]]
            routed = Routed(data["hidden_states"], data["topk_ids"], data["topk_weights"], peer.model.experts)
            return peer.call(routed, functools.partial(sorted_routes, routed.ids, peer.model.local_experts))()

        return Rival(next(iter(peers.values())).about, call)
