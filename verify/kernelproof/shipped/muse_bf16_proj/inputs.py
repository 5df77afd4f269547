"""The projection board's weights and inputs."""

import torch

from kernelproof.plugin.problem import Data, Draws, Weights
from kernelproof.shipped.challenge.nvfp4 import outlier_channels
from kernelproof.shipped.muse_bf16_proj.cases import SHAPES, output_width

WEIGHT_SEED = 5151


def make_weights(device: torch.device, shrink: int = 1) -> Weights:
    draws, weights = Draws(WEIGHT_SEED, device), {}
    for layer, (n, k) in SHAPES.items():
        weight = draws.normal(n // shrink, k // shrink) / (k // shrink) ** 0.5
        weights[layer] = weight if layer == "router" else weight.bfloat16()
    return weights


def _with_probes(x: torch.Tensor, draws: Draws) -> torch.Tensor:
    """Makes about an eighth of the rows one-hot. Each reads a column of the weights back exactly."""
    m, k = x.shape
    is_probe = draws.uniform(m) < 1 / 8
    if m >= 8:
        is_probe[draws.integers(0, m, 1)] = True
    column, sign, exponent = draws.integers(0, k, m), 2 * draws.integers(0, 2, m) - 1, draws.integers(3, 8, m)
    probes = torch.zeros_like(x).scatter_(1, column[:, None], (sign * 2**exponent).float()[:, None])
    return torch.where(is_probe[:, None], probes, x)


def make_inputs(weights: Weights, seed: int, m: int, layer: str, dist: str = "normal") -> Data:
    rows, k = weights[layer].shape
    draws = Draws(seed, weights[layer].device)
    x = draws.normal(m, k)
    if dist == "outliers":
        x = outlier_channels(x, draws.generator)
    config = {"m": m, "n": output_width(layer, m, rows), "k": k, "layer": layer}
    return {"x": _with_probes(x, draws).bfloat16(), "config": config}
