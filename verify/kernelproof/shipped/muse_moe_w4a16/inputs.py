"""The MoE board's weights and inputs."""

import torch

from kernelproof.plugin.problem import Data, Draws, Weights
from kernelproof.shipped.challenge import nvfp4
from kernelproof.shipped.muse_moe_w4a16.cases import EXPERTS, LOCAL_EXPERTS, TOP_K

WEIGHT_SEED = 5252


def draw_experts(draws: Draws, experts: int, width: int) -> Weights:
    weights = {}
    for name, rows in (("w13", 2 * width), ("w2", width)):
        parts = nvfp4.random_weights((experts, rows, width), draws.generator)
        weights[name], weights[f"{name}_sf"], weights[f"{name}_gs"] = parts
    return weights


def make_weights(device: torch.device, width: int) -> Weights:
    draws = Draws(WEIGHT_SEED, device)
    return draw_experts(draws, EXPERTS, width) | {"post_norm_w": (0.1 * draws.normal(width)).bfloat16()}


def busiest_start(ids: torch.Tensor) -> torch.Tensor:
    """The first expert of the GPU that gets the most routes."""
    return LOCAL_EXPERTS * torch.bincount(ids.flatten() // LOCAL_EXPERTS).argmax()


def experts_config(bs: int, width: int, sharding: str = "ep8") -> Data:
    sizes = {"bs": bs, "d_hidden": width, "d_expert": width, "n_experts": EXPERTS}
    return sizes | {"local_start": 0, "local_count": LOCAL_EXPERTS, "top_k": TOP_K, "sharding": sharding}


def draw_tokens(
    draws: Draws, tokens: int, width: int, experts: int, top_k: int, dist: str
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Their activations, their experts and those experts' shares."""
    x = draws.normal(tokens, width).bfloat16()
    scores = draws.uniform(tokens, experts)
    if dist == "skewed":
        popularity = 4 * draws.uniform(experts) ** 6
        x = nvfp4.outlier_channels(x, draws.generator)
    else:  # Student's t with two degrees of freedom
        popularity = 0.03 * draws.normal(experts) / (-draws.uniform(experts).clamp_min(1e-12).log()).sqrt()
    best, ids = (scores + popularity).topk(top_k)
    return x, ids, best / best.sum(dim=1, keepdim=True)


def make_inputs(device: torch.device, width: int, seed: int, bs: int, sharding: str, dist: str = "normal") -> Data:
    x, ids, route_weights = draw_tokens(Draws(seed, device), bs, width, EXPERTS, TOP_K, dist)
    return {
        "hidden_states": x,
        "topk_ids": ((ids - busiest_start(ids)) % EXPERTS).int(),
        "topk_weights": route_weights,
        "config": experts_config(bs, width, sharding),
    }
