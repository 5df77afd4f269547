"""A few stacked layers that decode token after token, for the integration audit of all four boards.

Every path gets the same tokens but keeps its own caches, so its errors travel up through the layers and on into
later steps. A board's kernel takes the place of its part of SGLang's layer, and the rest stays SGLang's.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelproof.plugin.problem import Baseline, Data, Draws, Setting, Weights
from kernelproof.shipped.challenge import nvfp4, sglang_kernels
from kernelproof.shipped.muse_attention_decode.baseline import scheduler_metadata
from kernelproof.shipped.muse_attention_decode.inputs import as_cached, make_paged_cache
from kernelproof.shipped.muse_attention_decode.reference import Context, as_rows, cache_rows, new_positions, rms
from kernelproof.shipped.muse_bf16_proj.cases import SHAPES
from kernelproof.shipped.muse_decode_layer.baseline import SglangLayer
from kernelproof.shipped.muse_decode_layer.cases import HIDDEN
from kernelproof.shipped.muse_decode_layer.inputs import draw_stream, layer_config, make_weights
from kernelproof.shipped.muse_decode_layer.reference import Layer
from kernelproof.shipped.muse_moe_w4a16.cases import TOP_K
from kernelproof.shipped.muse_moe_w4a16.inputs import busiest_start, experts_config

LAYER_KINDS = "sliding", "sliding", "sliding", "full"  # in the model's proportion
STEPS = 256
REQUESTS: dict[str, Any] = {"batch": 16, "ctx": 8000, "spread": "mixed", "dist": "soft", "page": 1}
SMALL_REQUESTS = REQUESTS | {"batch": 9, "ctx": 20}
# With the board's gates each branch is half of the stream, and random layers then magnify any rounding until, four
# layers on, SGLang is 80% from the reference and nothing can be told apart. This makes a branch about a tenth.
GATE_SHIFT = -0.75

LayerCall = Callable[[Data], tuple[torch.Tensor, torch.Tensor, torch.Tensor]]
Prepare = Callable[[Weights], Any]


def _with_projections(layer: SglangLayer, weights: Weights, prepare: Prepare, call: Callable[..., Any]) -> LayerCall:
    state = prepare({name: weights[name] for name in SHAPES})

    def project(x: torch.Tensor, name: str, n: int | None = None) -> torch.Tensor:
        config = {"m": len(x), "n": n or len(weights[name]), "k": x.shape[1], "layer": name}
        return call({"x": x, "config": config}, state).contiguous()

    layer.project = project
    return layer


def _with_attention(layer: SglangLayer, _: Weights, __: Prepare, call: Callable[..., Any]) -> LayerCall:
    layer.attention = lambda qkv, data: call(data | {"qkv": qkv[:, None]}).flatten(0, 1)
    return layer


def _with_experts(layer: SglangLayer, weights: Weights, prepare: Prepare, call: Callable[..., Any]) -> LayerCall:
    matrices = {name: weight for name, weight in weights.items() if name.startswith(("w13", "w2"))}
    state = prepare(matrices | {"post_norm_w": weights["post_expert_norm"]})
    layer.experts = lambda x, ids, shares: call(
        {"hidden_states": x, "topk_ids": ids, "topk_weights": shares, "config": experts_config(*x.shape)}, state
    )
    return layer


REPLACEMENTS = {
    "muse_bf16_proj": _with_projections,
    "muse_attention_decode": _with_attention,
    "muse_moe_w4a16": _with_experts,
}


def _reference_layer(weights: Weights) -> LayerCall:
    layer = Layer(weights)

    def call(data: Data) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        half = layer.attention_half(data, Context.gather(data))
        for name, new in (("k_cache", half.new.k), ("v_cache", half.new.v)):
            as_rows(data[name])[data["cache_loc"]] = as_cached(new, data).flatten(0, 1)
        ids = layer.biased_scores(half.h).topk(TOP_K).indices
        return *layer.expert_half(half, ids, data["local_start"]), ids

    return call


class Stack:
    """One path: its layers, and its own copy of each layer's tensors."""

    def __init__(self, layers: Sequence[LayerCall], start: Sequence[Data]) -> None:
        self.layers = layers
        self.data = [{name: x.clone() if torch.is_tensor(x) else x for name, x in data.items()} for data in start]

    def __call__(self) -> torch.Tensor:
        """The last layer's stream."""
        x, stream = self.data[0]["attn_input"], self.data[0]["stream"]
        for layer, data in zip(self.layers, self.data, strict=True):
            x, stream, _ = layer(data | {"attn_input": x, "stream": stream})
        return stream


class DecodeLoop:
    weights = None  # `prepare` is called for each layer

    def __init__(self, setting: Setting) -> None:
        self.device, self.seed, self.steps = setting.device, setting.seed, STEPS
        self.hidden, requests = (HIDDEN // 8, SMALL_REQUESTS) if setting.scaled_down else (HIDDEN, REQUESTS)
        self.helpers = {"nvfp4": nvfp4}
        self.setup: dict[str, Any] = {"layers": list(LAYER_KINDS), "steps": STEPS, **requests}
        self.layer_weights = [make_weights(self.device, self.hidden, self.seed + n) for n in range(len(LAYER_KINDS))]
        for weights, name in itertools.product(self.layer_weights, ("attn_residual_gate", "ffn_residual_gate")):
            weights[name] += GATE_SHIFT
        # One seed for all gives the layers the same requests, and the tables have room for every step.
        self.start: list[Data] = [
            make_paged_cache(Draws(self.seed, self.device), self.seed + n, layer=kind, q_len=STEPS, **requests)
            for n, kind in enumerate(LAYER_KINDS)
        ]
        for data in self.start:
            data["config"] |= {"q_len": 1} | layer_config(len(data["seq_lens"]), self.hidden)
            data["cu_seqlens_q"] //= STEPS
        self.start = [
            data | first for data, first in zip(self.start, self.step(0, self.seed + len(LAYER_KINDS)), strict=True)
        ]
        self.references = [_reference_layer(weights) for weights in self.layer_weights]
        self._choose_local_experts()

    def _choose_local_experts(self) -> None:
        """In each layer, those of the GPU that is the busiest at the first step."""
        passed: Data = {}
        for layer, data in zip(self.references, self.start, strict=True):
            data["local_start"] = data["seq_lens"].new_zeros(1)
            x, stream, ids = layer(data | passed)
            data["local_start"] += busiest_start(ids)
            passed = {"attn_input": x, "stream": stream}

    def step(self, number: int, seed: int) -> list[Data]:
        """For each layer, the tensors that change from step to step. A server makes them outside its graph too."""
        lengths = self.start[0]["seq_lens"] + number
        stream = draw_stream(Draws(seed, self.device), len(lengths), 1, self.hidden)
        shared = {
            "stream": stream,
            "attn_input": rms(stream).bfloat16(),
            "seq_lens": lengths,
            "cache_seqlens": lengths + 1,
        }
        positions = new_positions(self.start[0] | shared)
        shared |= {"positions": positions.flatten(), "cache_loc": cache_rows(self.start[0], positions).flatten()}
        return [shared | {"scheduler_metadata": scheduler_metadata(data | shared)} for data in self.start]

    def reference(self) -> Stack:
        return Stack(self.references, self.start)

    def baseline_path(self) -> tuple[Baseline, Stack]:
        return sglang_kernels.require(self.device), Stack(
            [SglangLayer(weights) for weights in self.layer_weights], self.start
        )

    def with_submission(self, board: str, prepare: Prepare, call: Callable[..., Any]) -> Stack:
        def layer(weights: Weights) -> LayerCall:
            if board in REPLACEMENTS:
                return REPLACEMENTS[board](SglangLayer(weights), weights, prepare, call)
            state = prepare(weights)
            return lambda data: call(data, state)

        return Stack(list(map(layer, self.layer_weights)), self.start)
