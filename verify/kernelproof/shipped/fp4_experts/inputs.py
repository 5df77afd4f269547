"""The weights and inputs of the board of 4-bit experts."""

import math

import torch

from kernelproof.plugin.problem import Data, Draws, Weights
from kernelproof.shipped.challenge import nvfp4
from kernelproof.shipped.fp4_experts.cases import Model
from kernelproof.shipped.muse_moe_w4a16.inputs import draw_tokens

WEIGHT_SEED = 4120
MX_BLOCK, E8M0_BIAS = 32, 127
GPT_OSS_SWIGLU = {"alpha": 1.702, "limit": 7.0, "up_offset": 1.0}
PLAIN_SWIGLU = {"alpha": 1.0, "limit": 0.0, "up_offset": 0.0}
# Of the gate and up projections' outputs, so that the limit cuts one in twelve.
GPT_OSS_DEVIATION = 4
# Of a block's exponent about its row's, and of a row's about its matrix's. A row then spans four octaves or so.
BLOCK_OCTAVES, ROW_OCTAVES = 0.8, 0.5
UNIT_DEVIATION = 4.8  # of a uniform code times such a scale


def _draw_mxfp4(draws: Draws, experts: int, n: int, k: int, deviation: float) -> Weights:
    middle = E8M0_BIAS + math.log2(deviation / UNIT_DEVIATION / math.sqrt(k))
    exponents = (
        middle + ROW_OCTAVES * draws.normal(experts, n, 1) + BLOCK_OCTAVES * draws.normal(experts, n, k // MX_BLOCK)
    )
    return {
        "": draws.integers(0, 256, experts, n, k // 2, dtype=torch.uint8),
        "_sf": exponents.round().to(torch.uint8),
        "_bias": draws.normal(experts, n).bfloat16(),
    }


def make_weights(device: torch.device, models: dict[str, Model]) -> Weights:
    draws, weights = Draws(WEIGHT_SEED, device), Weights()
    for name, model in models.items():
        for matrix, n, k in (("w13", 2 * model.inner, model.hidden), ("w2", model.hidden, model.inner)):
            if model.is_gpt_oss:
                parts = _draw_mxfp4(draws, model.local_experts, n, k, GPT_OSS_DEVIATION if matrix == "w13" else 0.2)
            else:
                drawn = nvfp4.random_weights((model.local_experts, n, k), draws.generator)
                parts = dict(zip(("", "_sf", "_gs"), drawn, strict=True))
            weights |= {f"{name}.{matrix}{part}": tensor for part, tensor in parts.items()}
    return weights


def make_inputs(device: torch.device, sizes: Model, seed: int, model: str, tokens: int, dist: str = "normal") -> Data:
    """The routes are drawn as on the challenge's board, and this GPU is the one that gets the most."""
    x, ids, route_weights = draw_tokens(Draws(seed, device), tokens, sizes.hidden, sizes.experts, sizes.top_k, dist)
    gpu = ids // sizes.local_experts
    return {
        "hidden_states": x,
        "topk_ids": torch.where(gpu == gpu.flatten().bincount().argmax(), ids % sizes.local_experts, -1).int(),
        "topk_weights": route_weights,
        "config": {"model": model, **(GPT_OSS_SWIGLU if sizes.is_gpt_oss else PLAIN_SWIGLU)},
    }
