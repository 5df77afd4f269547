"""`Int4Experts` on one rank, beside Humming on the same bytes, as compressed-tensors stores them."""

from functools import cache, partial
from typing import Any

import torch

import muse_kernels
from kernelproof.judge.audits.survey.operators.experts import NAME, RankOfExperts
from kernelproof.judge.audits.survey.subjects import Subject
from kernelproof.plugin.board import Work
from kernelproof.plugin.problem import Draws, Weights
from kernelproof.shipped.fp4_experts.cases import Model
from kernelproof.shipped.fp4_experts.inputs import PLAIN_SWIGLU
from kernelproof.shipped.fp4_experts.peer import HUMMING_PADDING, Humming
from kernelproof.shipped.fp4_experts.reference import Reference

CODE_DEVIATION = 4.7  # of a uniform code about its zero point


def _int4_weight(weights: Weights, matrix: str) -> muse_kernels.Int4Weight:
    return muse_kernels.Int4Weight(weights[matrix], weights[f"{matrix}_sf"], weights.get(f"{matrix}_zp"))


def _draw_weights(draws: Draws, model: Model, group: int, has_zero_points: bool) -> Weights:
    weights = Weights()
    for matrix, n, k in (("w13", 2 * model.inner, model.hidden), ("w2", model.hidden, model.inner)):
        name, groups = f"{NAME}.{matrix}", (model.local_experts, n, k // group)
        weights[name] = draws.integers(0, 256, model.local_experts, n, k // 2, dtype=torch.uint8)
        weights[f"{name}_sf"] = draws.uniform(*groups).add_(0.5).div_(CODE_DEVIATION * k**0.5).bfloat16()
        if has_zero_points:
            weights[f"{name}_zp"] = draws.integers(5, 11, *groups, dtype=torch.uint8)
    return weights


class Int4Reference(Reference):
    def _dequantized(self, name: str, expert: int) -> torch.Tensor:
        codes, scales, zero_points = _int4_weight(self.weights, name)
        groups = torch.stack([codes[expert] % 16, codes[expert] // 16], dim=2).view(*scales.shape[1:], -1).float()
        groups -= 8 if zero_points is None else zero_points[expert, ..., None]
        return (groups * scales[expert, ..., None]).flatten(1)


class Int4Humming(Humming):
    def layer_of(self, weights: Weights, matrix: str) -> Any:
        from humming.layer import HummingLayer

        codes, scales, zero_points = _int4_weight(weights, matrix)
        experts, n, k = *codes.shape[:2], 2 * codes.shape[2]
        config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "type": "int", "num_bits": 4}
        config |= {"strategy": "group", "group_size": k // scales.shape[2], "symmetric": zero_points is None}
        with codes.device:
            layer = HummingLayer(n, k, config, num_experts=experts, torch_dtype=scales.dtype, **HUMMING_PADDING)
        tensors = {"weight_packed": codes.view(torch.int32), "weight_scale": scales}
        if zero_points is not None:  # eight rows to a word
            pairs = zero_points[:, 0::2] | zero_points[:, 1::2] << 4
            tensors["weight_zero_point"] = pairs.mT.contiguous().view(torch.int32).mT
        layer.load_from_tensors(tensors)
        layer.transform()
        return layer


class Int4Experts(RankOfExperts):
    def __init__(self, subject: Subject, device: torch.device, seed: int) -> None:
        super().__init__(subject, device)
        self.group, self.has_zero_points = subject.sizes["group"], subject.sizes["has_zero_points"]
        weights = _draw_weights(Draws(seed, device), self.model, self.group, self.has_zero_points)
        gate_up, down = (_int4_weight(weights, f"{NAME}.{matrix}") for matrix in ("w13", "w2"))
        self.swiglu, self.reference = PLAIN_SWIGLU, Int4Reference(weights)
        self.module = cache(partial(muse_kernels.Int4Experts, gate_up=gate_up, down=down, top_k=self.model.top_k))
        self.humming = cache(partial(Int4Humming, weights, NAME, self.model))

    def work(self, tokens: int, experts: int, routes: int) -> Work:
        weights = 3 * self.model.hidden * self.model.inner
        bits = 4 * weights + weights // self.group * (16 + 4 * self.has_zero_points)
        return Work(experts * bits // 8 + 4 * tokens * self.model.hidden, 2 * routes * weights)
