"""Humming as whole experts: SGLang's kernels activate between its two products, and sum after them."""

import importlib.metadata
import importlib.util
import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from kernelproof.plugin.problem import Baseline, NotInstalled, Weights
from kernelproof.shipped.challenge import sglang_kernels
from kernelproof.shipped.fp4_experts.cases import Model
from kernelproof.shipped.fp4_experts.inputs import GPT_OSS_SWIGLU

Order = tuple[torch.Tensor, ...]  # the routes in blocks, each block's expert, and the number of rows in all the blocks
HUMMING_PADDING = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}
HUMMING_PARTS = {"": "weight", "_sf": "weight_scale", "_gs": "weight_scale_2", "_bias": "bias"}
INDEXED = json.dumps({"gemm_type": "indexed"})


class Routed(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor  # -1 for another rank's expert
    weights: torch.Tensor
    all_experts: int


def activation_of(model: Model, routed: Routed) -> Callable[[torch.Tensor], torch.Tensor]:
    from sglang.kernels.ops.activation.activation import silu_and_mul
    from sglang.kernels.ops.activation.minimax_m3_swiglu import swiglu_oai_split

    if model.is_gpt_oss:
        alpha, up_offset, limit = (GPT_OSS_SWIGLU[name] for name in ("alpha", "up_offset", "limit"))
        return partial(swiglu_oai_split, alpha=alpha, beta=up_offset, limit=limit)
    return partial(silu_and_mul, expert_ids=routed.ids.view(-1), expert_step=1)


def weighted_sum_of(routed: Routed) -> Callable[[torch.Tensor], torch.Tensor]:
    """It skips the routes to other ranks, whose rows no product writes."""
    from sglang.kernels.ops.moe.moe_fused_mul_sum import moe_fused_mul_sum

    return lambda rows: moe_fused_mul_sum(rows.view(*routed.ids.shape, -1), routed.weights, topk_ids=routed.ids)


class Humming:
    """Its indexed products, which gather their own rows."""

    def __init__(self, weights: Weights, name: str, model: Model) -> None:
        if not importlib.util.find_spec("humming"):
            raise NotInstalled("Humming is not installed; `make baseline` installs it")
        sglang_kernels.require(weights[f"{name}.w13"].device)
        self.about = Baseline(name="Humming", version=importlib.metadata.version("humming-kernels"))
        self.model = model
        self.layers = [self.layer_of(weights, f"{name}.{matrix}") for matrix in ("w13", "w2")]

    def layer_of(self, weights: Weights, matrix: str) -> Any:
        from humming.layer import HummingLayer

        experts, n, half_k = (codes := weights[matrix]).shape
        is_mxfp4 = self.model.is_gpt_oss
        config = {"quant_method": "mxfp4"} if is_mxfp4 else {"quant_method": "modelopt", "quant_algo": "nvfp4"}
        settings = {"num_experts": experts, "has_bias": is_mxfp4, "torch_dtype": torch.bfloat16}
        with codes.device:
            layer = HummingLayer(n, 2 * half_k, config, **settings, **HUMMING_PADDING)
        given = {theirs: weights[matrix + ours] for ours, theirs in HUMMING_PARTS.items() if matrix + ours in weights}
        layer.load_from_tensors({name: tensor.view(getattr(layer, name).shape) for name, tensor in given.items()})
        layer.transform()
        return layer

    def call(self, routed: Routed, sort: Callable[[int], Order]) -> Callable[[], torch.Tensor]:
        """`sort` takes the rows of a block. Humming takes no block of another rank's routes."""
        from humming.tune import get_heuristics_config

        local, top_k = self.model.local_experts, self.model.top_k
        activate, add_up = activation_of(self.model, routed), weighted_sum_of(routed)
        rows = -(-routed.ids.numel() * local // routed.all_experts)  # as a server expects them, before it has routed
        tunings = [get_heuristics_config(own.humming_config, shape_m=rows, gemm_type="indexed") for own in self.layers]
        first_block, second_block = (tuning["block_shape"][0] for tuning in tunings)
        first, second = (
            partial(layer, valid_shape_m=rows, compute_config=INDEXED, tuning_config=json.dumps(tuning))
            for layer, tuning in zip(self.layers, tunings, strict=True)
        )

        def experts() -> torch.Tensor:
            order, owners, count = sort(first_block)
            hidden = activate(
                first(routed.x, sorted_ids=order, expert_ids=owners, num_tokens_padded=count, top_k=top_k)
            )
            if second_block != first_block:
                order, owners, count = sort(second_block)
            return add_up(second(hidden, sorted_ids=order, expert_ids=owners, num_tokens_padded=count, top_k=1))

        return experts
