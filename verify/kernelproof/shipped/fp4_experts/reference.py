"""The 4-bit experts in FP32."""

import functools

import torch

from kernelproof.plugin.problem import Data, Weights
from kernelproof.shipped.challenge import nvfp4
from kernelproof.shipped.fp4_experts.inputs import MX_BLOCK


class Reference:
    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.matrix = functools.cache(self._dequantized)  # 8.4 GB for all, and most of a check's time without it

    def _dequantized(self, name: str, expert: int) -> torch.Tensor:
        codes, scales = self.weights[name][expert], self.weights[f"{name}_sf"][expert]
        if f"{name}_gs" in self.weights:
            return nvfp4.dequantize(codes, scales, self.weights[f"{name}_gs"][expert])
        return nvfp4.unpack_e2m1(codes) * scales.view(torch.float8_e8m0fnu).float().repeat_interleave(MX_BLOCK, 1)

    def _project(self, x: torch.Tensor, name: str, expert: int) -> torch.Tensor:
        y = x @ self.matrix(name, expert).T
        return y + self.weights[f"{name}_bias"][expert] if f"{name}_bias" in self.weights else y

    def __call__(self, data: Data) -> torch.Tensor:
        x, ids, config = data["hidden_states"].float(), data["topk_ids"], data["config"]
        out, limit = torch.zeros_like(x), config["limit"] or torch.inf
        for expert in ids[ids >= 0].unique().tolist():
            tokens, slots = (ids == expert).nonzero(as_tuple=True)
            gate, up = self._project(x[tokens], f"{config['model']}.w13", expert).chunk(2, dim=1)
            gate, up = gate.clamp_max(limit), up.clamp(-limit, limit) + config["up_offset"]
            y = self._project(gate * (config["alpha"] * gate).sigmoid() * up, f"{config['model']}.w2", expert)
            out.index_add_(0, tokens, data["topk_weights"][tokens, slots, None] * y)
        return out.bfloat16()
