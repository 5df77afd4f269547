"""The board of ordinary paged attention, as the judge sees it."""

import functools
from typing import Any

from kernelproof.plugin.board import Case
from kernelproof.plugin.problem import Probe, Rival, Setting, Trial, Weights
from kernelproof.shipped.challenge import sglang_kernels
from kernelproof.shipped.muse_attention_decode.baseline import scheduler_metadata
from kernelproof.shipped.muse_attention_decode.inputs import new_slots
from kernelproof.shipped.paged_gqa.baseline import flash_attention
from kernelproof.shipped.paged_gqa.cases import LAYERS
from kernelproof.shipped.paged_gqa.inputs import make_inputs
from kernelproof.shipped.paged_gqa.reference import check


class PagedGqa:
    weights: Weights | None = None

    def __init__(self, setting: Setting) -> None:
        self.device = setting.device
        self.helpers: dict[str, Any] = {}
        self.setup: dict[str, Any] = {}
        self.probes: dict[str, Probe] = {}

    def draw(self, case: Case, seed: int) -> Trial:
        data = make_inputs(self.device, seed, **case.params)
        data["scheduler_metadata"] = scheduler_metadata(data)
        _, q_len, q_heads, _ = data["q"].shape
        needed = LAYERS[case.params["layer"]].work(data["seq_lens"].tolist(), q_len, q_heads, data["k"].shape[2])
        return Trial(data, needed, functools.partial(check, data), new_slots(data))

    def baseline(self) -> Rival:
        return Rival(sglang_kernels.require(self.device), flash_attention)

    def peer(self) -> None:
        return None
