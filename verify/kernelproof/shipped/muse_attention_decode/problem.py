"""The attention board, as the judge sees it."""

import functools
from typing import Any

import torch

from kernelproof.plugin.board import Case
from kernelproof.plugin.checks import row_errors
from kernelproof.plugin.problem import Data, Rival, Setting, Trial, Weights
from kernelproof.shipped.challenge import sglang_kernels
from kernelproof.shipped.muse_attention_decode.baseline import FlashAttention, fused_verify, scheduler_metadata
from kernelproof.shipped.muse_attention_decode.cases import attention_work
from kernelproof.shipped.muse_attention_decode.inputs import make_inputs, new_slots
from kernelproof.shipped.muse_attention_decode.probes import CacheProbes
from kernelproof.shipped.muse_attention_decode.reference import Context, check


class Attention:
    weights: Weights | None = None

    def __init__(self, setting: Setting) -> None:
        self.device = setting.device
        self.helpers: dict[str, Any] = {}
        self.setup: dict[str, Any] = {}
        self.probes = CacheProbes(("qkv",), qkv=lambda data: data["qkv"], changes=row_errors).by_name()

    def draw(self, case: Case, seed: int) -> Trial:
        data = make_inputs(self.device, seed, **case.params)
        data["scheduler_metadata"] = scheduler_metadata(data)
        context = functools.cache(lambda: Context.gather(data))
        lengths, q_len = data["seq_lens"].tolist(), data["config"]["q_len"]
        needed = attention_work(lengths, q_len, case.params["layer"], case.params["heads"])
        return Trial(data, needed, lambda after, output: check(data, context(), after, output), new_slots(data))

    def baseline(self) -> Rival:
        about, attention = sglang_kernels.require(self.device), FlashAttention()

        def call(data: Data) -> torch.Tensor:
            return attention(data["qkv"].flatten(0, 1), data).unflatten(0, data["qkv"].shape[:2])

        return Rival(about, call)

    def peer(self) -> Rival:
        return Rival(sglang_kernels.require(self.device, sglang_kernels.PEER_VERSION), fused_verify)
