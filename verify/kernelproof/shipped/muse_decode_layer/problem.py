"""The layer board, as the judge sees it."""

import functools
from typing import Any

import torch

from kernelproof.plugin.board import Case
from kernelproof.plugin.problem import Data, Draws, Rival, Setting, Trial
from kernelproof.shipped.challenge import nvfp4, sglang_kernels
from kernelproof.shipped.muse_attention_decode.baseline import scheduler_metadata
from kernelproof.shipped.muse_attention_decode.cases import attention_work
from kernelproof.shipped.muse_attention_decode.inputs import new_slots
from kernelproof.shipped.muse_attention_decode.probes import CacheProbes
from kernelproof.shipped.muse_attention_decode.reference import Context
from kernelproof.shipped.muse_decode_layer import router_search
from kernelproof.shipped.muse_decode_layer.baseline import SglangLayer
from kernelproof.shipped.muse_decode_layer.cases import HIDDEN, layer_work
from kernelproof.shipped.muse_decode_layer.checks import check, token_changes
from kernelproof.shipped.muse_decode_layer.inputs import WEIGHT_SEED, draw_router, make_inputs, make_weights
from kernelproof.shipped.muse_decode_layer.reference import AfterAttention, Layer
from kernelproof.shipped.muse_moe_w4a16.cases import EXPERTS, TOP_K, expert_work
from kernelproof.shipped.muse_moe_w4a16.inputs import busiest_start
from kernelproof.shipped.muse_moe_w4a16.reference import count_local

ROUTER_SEARCH, QUICK_ROUTER_SEARCH = (8, 5000), (1, 200)  # inputs of each case, and routers to try on them


class DecoderLayer:
    def __init__(self, setting: Setting) -> None:
        self.device, self.hidden = setting.device, HIDDEN // 8 if setting.scaled_down else HIDDEN
        self.weights = make_weights(self.device, self.hidden)
        self.reference = Layer(self.weights)
        self.helpers = {"nvfp4": nvfp4}
        self.probes = CacheProbes(("attn_input", "stream"), self.reference.qkv, token_changes).by_name()
        self.setup: dict[str, Any] = {"weight_seed": WEIGHT_SEED}
        if not (setting.scaled_down or setting.rehearsal):
            inputs, tries = QUICK_ROUTER_SEARCH if setting.quick else ROUTER_SEARCH
            sample = router_search.Sample.draw(
                lambda *how: self._router_input(self._inputs(*how)), setting.seed, inputs
            )
            seed, error = router_search.search(sample, setting.seed, tries)
            self.weights |= draw_router(Draws(seed, self.device), self.hidden)
            self.setup |= {"router_seed": seed, "router_error": error}

    def _inputs(self, case: Case, seed: int) -> Data:
        return make_inputs(self.device, self.hidden, seed, **case.params)

    def _router_input(self, data: Data) -> torch.Tensor:
        return self.reference.attention_half(data, Context.gather(data)).h

    def _halves(self, data: Data) -> list[AfterAttention]:
        """Exact, and with FP8 queries."""
        context = Context.gather(data)
        return [self.reference.attention_half(data, context, fp8_queries) for fp8_queries in (False, True)]

    def draw(self, case: Case, seed: int) -> Trial:
        data = self._inputs(case, seed)
        ids = self.reference.biased_scores(self._router_input(data)).topk(TOP_K).indices
        data["local_start"] = busiest_start(ids).int().view(1)
        data["scheduler_metadata"] = scheduler_metadata(data)

        attention = attention_work(data["seq_lens"].tolist(), data["config"]["q_len"], case.params["layer"])
        experts = expert_work(len(ids), *count_local((ids - data["local_start"]) % EXPERTS))
        needed = layer_work(len(ids), attention, experts)
        halves = functools.cache(lambda: self._halves(data))
        return Trial(
            data, needed, lambda after, out: check(self.reference, data, halves(), after, out), new_slots(data)
        )

    def baseline(self) -> Rival:
        about = sglang_kernels.require(self.device)
        return Rival(about, SglangLayer(self.weights))

    def peer(self) -> None:
        return None
