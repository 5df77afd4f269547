"""INT4 experts of every group size, with and without zero points, in both dtypes."""

import tempfile
from pathlib import Path

import torch

from kernelproof.plugin.problem import Draws
from muse_kernels import Int4Experts, Int4Weight
from support.modules import assert_same
from support.other_experts import CLAMPED, assert_batches_are_right

BF16, FP16 = torch.bfloat16, torch.float16


def draw_weight(draws, experts, n, k, group, has_zero_points=False, dtype=BF16):
    """A group of 0 is a whole row. A few scales are negative, as some quantizers make them."""
    groups = experts, n, k // (group or k)
    scales = (0.5 + draws.uniform(*groups)) * (draws.uniform(*groups) - 0.1).sign() / (6 * k**0.5)
    zero_points = draws.integers(0, 16, *groups, dtype=torch.uint8) if has_zero_points else None
    return Int4Weight(draws.integers(0, 256, experts, n, k // 2, dtype=torch.uint8), scales.to(dtype), zero_points)


def draw_weights(device, count, hidden, inner, group, has_zero_points, dtype, activation="swiglu", has_biases=False):
    draws, rows = Draws(0, device), inner if activation == "relu2" else 2 * inner
    weights = {
        "gate_up": draw_weight(draws, count, rows, hidden, group, has_zero_points, dtype),
        "down": draw_weight(draws, count, hidden, inner, group, has_zero_points, dtype),
        "activation": activation,
    }
    if has_biases:
        weights |= {"gate_up_bias": draws.normal(count, rows), "down_bias": draws.normal(count, hidden)}
    return weights


def answers(device):
    asymmetric = draw_weights(device, 2, 96, 64, 32, True, FP16, has_biases=True) | {"swiglu": CLAMPED}
    by_row = draw_weights(device, 2, 160, 32, 0, False, BF16, "relu2")
    mixed = by_row | {"down": draw_weight(Draws(1, device), 2, 160, 32, 32, has_zero_points=True)}
    for weights in (asymmetric, by_row, mixed):
        assert_batches_are_right(weights, [3], top_k=2)
    with tempfile.TemporaryDirectory() as folder:
        (module := Int4Experts(**asymmetric)).save(Path(folder, "experts"))
        assert_same(Int4Experts.load(Path(folder, "experts"), device), module)
