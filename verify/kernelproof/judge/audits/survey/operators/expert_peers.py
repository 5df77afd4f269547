"""Humming and Marlin as whole experts: SGLang's kernels sort the routes, activate and sum round their two products."""

import importlib.util
import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from kernelproof.judge.audits.survey.operators.comparison import Call
from kernelproof.plugin.problem import NotInstalled, Weights
from kernelproof.shipped.challenge import sglang_kernels
from kernelproof.shipped.fp4_experts.baseline import PART_NAMES, marlin_layer
from kernelproof.shipped.fp4_experts.cases import Model
from kernelproof.shipped.fp4_experts.inputs import GPT_OSS_SWIGLU
from kernelproof.shipped.muse_moe_w4a16.baseline import SMALL_ALIGN_ROUTES, aligned_routes

Order = tuple[torch.Tensor, ...]  # the routes in blocks, each block's expert, and the number of rows in all the blocks
# With fewer, SGLang's aligner takes another kernel, which needs all of sgl_kernel and keeps no prefix sums.
LEAST_ALIGNED_EXPERTS = 64
HUMMING_PADDING = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}
HUMMING_PARTS = {"": "weight", "_sf": "weight_scale", "_gs": "weight_scale_2", "_bias": "bias"}
INDEXED = json.dumps({"gemm_type": "indexed"})


class Routed(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor  # -1 for another rank's expert
    weights: torch.Tensor
    all_ids: torch.Tensor  # with the other ranks' experts numbered after this one's
    all_experts: int


def _activation(model: Model, routed: Routed) -> Callable[[torch.Tensor], torch.Tensor]:
    from sglang.kernels.ops.activation.activation import silu_and_mul
    from sglang.kernels.ops.activation.minimax_m3_swiglu import swiglu_oai_split

    if model.is_gpt_oss:
        alpha, up_offset, limit = (GPT_OSS_SWIGLU[name] for name in ("alpha", "up_offset", "limit"))
        return partial(swiglu_oai_split, alpha=alpha, beta=up_offset, limit=limit)
    return partial(silu_and_mul, expert_ids=routed.ids.view(-1), expert_step=1)


def _weighted_sum(routed: Routed) -> Callable[[torch.Tensor], torch.Tensor]:
    """It skips the routes to other ranks, whose rows no product writes."""
    from sglang.kernels.ops.moe.moe_fused_mul_sum import moe_fused_mul_sum

    return lambda rows: moe_fused_mul_sum(rows.view(*routed.ids.shape, -1), routed.weights, topk_ids=routed.ids)


def _sorting_all(routed: Routed) -> Callable[[int], Order]:
    from sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size import moe_align_block_size

    experts, is_large = max(routed.all_experts, LEAST_ALIGNED_EXPERTS), routed.ids.numel() > SMALL_ALIGN_ROUTES
    return lambda block: moe_align_block_size(routed.ids, block, experts, pad_expert_ids=is_large)


def _sorting_local(routed: Routed, local: int) -> Callable[[int], Order]:
    """Humming takes no block of another rank's routes, and only sgl_kernel's own build of the aligner drops them.

    Here they are sorted last, behind an id that no route has. That id's prefix sum is the number of local rows.
    """
    from sglang.kernels.ops.moe.moe_align import moe_align_block_size

    ids = routed.all_ids + (routed.all_ids >= local)
    buckets = max(routed.all_experts, LEAST_ALIGNED_EXPERTS) + 2  # the first is for -1

    def sort(block: int) -> Order:
        blocks = ids.numel() // block + min(ids.numel(), buckets)
        order, experts, total, sums = (ids.new_empty(size) for size in (blocks * block, blocks, 1, buckets + 1))
        moe_align_block_size(ids, buckets, block, order, experts, total, sums, True, pad_expert_ids=True)
        return order, experts, sums[local + 1 : local + 2]

    return sort


def _humming_layer(weights: Weights, matrix: str, model: Model) -> Any:
    from humming.layer import HummingLayer

    experts, n, half_k = (codes := weights[matrix]).shape
    config = {"quant_method": "mxfp4"} if model.is_gpt_oss else {"quant_method": "modelopt", "quant_algo": "nvfp4"}
    settings = {"num_experts": experts, "has_bias": model.is_gpt_oss, "torch_dtype": torch.bfloat16}
    with codes.device:
        layer = HummingLayer(n, 2 * half_k, config, **settings, **HUMMING_PADDING)
    given = {theirs: weights[matrix + ours] for ours, theirs in HUMMING_PARTS.items() if matrix + ours in weights}
    layer.load_from_tensors({name: tensor.view(getattr(layer, name).shape) for name, tensor in given.items()})
    layer.transform()
    return layer


class Humming:
    """Its indexed products, which gather their own rows."""

    def __init__(self, weights: Weights, name: str, model: Model) -> None:
        if not importlib.util.find_spec("humming"):
            raise NotInstalled("Humming is not installed; `pip install humming-kernels` adds it")
        sglang_kernels.require(weights[f"{name}.w13"].device)
        self.model = model
        self.layers = [_humming_layer(weights, f"{name}.{matrix}", model) for matrix in ("w13", "w2")]

    def call(self, routed: Routed) -> Call:
        from humming.tune import get_heuristics_config

        local, top_k = self.model.local_experts, self.model.top_k
        sort = _sorting_all(routed) if local == routed.all_experts else _sorting_local(routed, local)
        activate, add_up = _activation(self.model, routed), _weighted_sum(routed)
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


class Marlin:
    """The board's baseline zeroes other ranks' rows, in a further build. This sum needs neither."""

    def __init__(self, weights: Weights, name: str, model: Model) -> None:
        sglang_kernels.require(weights[f"{name}.w13"].device)
        self.model, self.layer = model, marlin_layer(weights, name, model)

    def call(self, routed: Routed) -> Call:
        from sgl_kernel.scalar_type import scalar_types
        from sglang.kernels.ops.moe.moe_wna16_marlin import moe_wna16_marlin_gemm

        model, layer, routes = self.model, self.layer, routed.ids.numel()
        activate, add_up = _activation(model, routed), _weighted_sum(routed)
        width, inner = 16 * layer.w13_weight.shape[1], 16 * layer.w2_weight.shape[1]  # as padded
        aligned_experts = max(routed.all_experts, LEAST_ALIGNED_EXPERTS)

        def product(rows: torch.Tensor, matrix: str, n: int, block: int, order: Order) -> torch.Tensor:
            codes, scales, global_scales, bias = (getattr(layer, f"{matrix}_{part}") for part in PART_NAMES.values())
            return moe_wna16_marlin_gemm(
                *(rows, rows.new_empty(routes, n), codes, bias, scales, global_scales, None, None, None),
                *(layer.workspace, *order, routed.weights),
                moe_block_size=block,
                top_k=routes // len(rows),
                mul_topk_weights=False,
                is_ep=True,
                b_q_type=scalar_types.float4_e2m1f,
                size_m=len(rows),
                size_n=n,
                size_k=rows.shape[1],
                use_atomic_add=not model.is_gpt_oss,
                use_fp32_reduce=True,
            )

        def experts() -> torch.Tensor:
            x = F.pad(routed.x, (0, width - model.hidden)) if width > model.hidden else routed.x
            # The first count sets the size of a block, from each expert's share of the routes.
            block, order = aligned_routes(routed.ids, routed.all_experts, aligned_experts)
            hidden = activate(product(x, "w13", 2 * inner, block, order))
            return add_up(product(hidden, "w2", width, block, order))[:, : model.hidden]

        return experts
