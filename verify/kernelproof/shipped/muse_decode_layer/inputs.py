"""The layer board's weights and inputs."""

import functools
from typing import Any

import torch

from kernelproof.plugin.problem import Data, Draws, Weights
from kernelproof.shipped.challenge.nvfp4 import outlier_channels
from kernelproof.shipped.muse_attention_decode.inputs import make_paged_cache
from kernelproof.shipped.muse_attention_decode.reference import rms
from kernelproof.shipped.muse_bf16_proj.cases import SHAPES
from kernelproof.shipped.muse_moe_w4a16.cases import EXPERTS, LOCAL_EXPERTS, TOP_K
from kernelproof.shipped.muse_moe_w4a16.inputs import draw_experts

WEIGHT_SEED = 5353
STRUCTURE_SEED = 5354
TOPICS = 4


@functools.cache
def _structure(hidden: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean and the few directions that all streams share, and that make some experts popular."""
    draws = Draws(STRUCTURE_SEED, "cpu")
    return draws.normal(hidden).to(device), draws.normal(TOPICS, hidden).to(device)


def draw_router(draws: Draws, hidden: int) -> Weights:
    mean, _ = _structure(hidden, draws.device)
    router = 0.045 * draws.normal(EXPERTS, hidden) + 0.07 * draws.normal(EXPERTS, 1) * mean / hidden**0.5
    return {"router": router, "router_bias": 0.055 * draws.normal(EXPERTS)}


def make_weights(device: torch.device, hidden: int, seed: int = WEIGHT_SEED) -> Weights:
    draws, width = Draws(seed, device), hidden // 2
    shapes = {
        "qkv_gate": (SHAPES["qkv_gate"][0], hidden),
        "o": (hidden, SHAPES["o"][1]),
        "pooler": (width, hidden),
        "unpooler": (hidden, width),
    }
    weights = {name: (draws.normal(n, k) / k**0.5).bfloat16() for name, (n, k) in shapes.items()}
    for names, deviation, size in (
        (("attn_residual_gate", "ffn_residual_gate"), 0.3, hidden),
        (("pre_ffn_norm", "post_ffn_norm", "next_pre_attn_norm"), 0.1, hidden),
        (("pre_expert_norm", "post_expert_norm"), 0.1, width),
    ):
        weights |= {name: (deviation * draws.normal(size)).bfloat16() for name in names}
    weights |= draw_router(draws, hidden) | draw_experts(draws, LOCAL_EXPERTS, width)
    for name in ("w13_gs", "w2_gs"):
        weights[name] *= draws.normal(LOCAL_EXPERTS).exp()
    return weights


def draw_stream(draws: Draws, batch: int, q_len: int, hidden: int) -> torch.Tensor:
    mean, topics = _structure(hidden, draws.device)
    mixture, noise = draws.normal(batch * q_len, TOPICS), draws.normal(batch * q_len, hidden)
    structured = torch.ones(batch, q_len, device=draws.device)
    if 1 < q_len <= 8:  # draft tokens are less predictable
        structured[:, 1:] = 0.6
    d = structured.view(-1, 1)
    return d * (0.7 * mean + (0.9 / TOPICS) ** 0.5 * mixture @ topics) + (1 - 0.9 * d**2).sqrt() * noise


def layer_config(tokens: int, hidden: int) -> dict[str, int]:
    return {"tokens": tokens, "hidden": hidden, "n_experts": EXPERTS, "top_k": TOP_K, "local_experts": LOCAL_EXPERTS}


def make_inputs(device: torch.device, hidden: int, seed: int, **params: Any) -> Data:
    """All of `data` but `local_start`, which follows from the routing."""
    draws = Draws(seed, device)
    data = make_paged_cache(draws, seed, **params)
    stream = draw_stream(draws, data["config"]["batch"], data["config"]["q_len"], hidden)
    if params.get("dist") == "outliers":
        stream = outlier_channels(stream, draws.generator, factor=10)
    data["config"] |= layer_config(len(stream), hidden)
    return data | {"stream": stream, "attn_input": rms(stream).bfloat16()}
