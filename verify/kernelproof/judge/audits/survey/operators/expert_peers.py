"""Humming and Marlin as whole experts: SGLang's kernels sort the routes, activate and sum round their two products."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from kernelproof.judge.audits.survey.operators.comparison import Call
from kernelproof.plugin.problem import Weights
from kernelproof.shipped.challenge import sglang_kernels
from kernelproof.shipped.fp4_experts.baseline import PART_NAMES, marlin_layer
from kernelproof.shipped.fp4_experts.cases import Model
from kernelproof.shipped.fp4_experts.peer import Humming, Order, Routed, activation_of, weighted_sum_of
from kernelproof.shipped.muse_moe_w4a16.baseline import SMALL_ALIGN_ROUTES, aligned_routes

# With fewer, SGLang's aligner takes another kernel, which needs all of sgl_kernel and keeps no prefix sums.
LEAST_ALIGNED_EXPERTS = 64


def _sorting_all(routed: Routed) -> Callable[[int], Order]:
    from sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size import moe_align_block_size

    experts, is_large = max(routed.all_experts, LEAST_ALIGNED_EXPERTS), routed.ids.numel() > SMALL_ALIGN_ROUTES
    return lambda block: moe_align_block_size(routed.ids, block, experts, pad_expert_ids=is_large)


def _sorting_local(routed: Routed, all_ids: torch.Tensor, local: int) -> Callable[[int], Order]:
    """Only sgl_kernel's own build of the aligner drops the other ranks' routes.

    Here they are sorted last, behind an id that no route has. That id's prefix sum is the number of local rows.
    """
    from sglang.kernels.ops.moe.moe_align import moe_align_block_size

    ids = all_ids + (all_ids >= local)
    buckets = max(routed.all_experts, LEAST_ALIGNED_EXPERTS) + 2  # the first is for -1

    def sort(block: int) -> Order:
        blocks = ids.numel() // block + min(ids.numel(), buckets)
        order, experts, total, sums = (ids.new_empty(size) for size in (blocks * block, blocks, 1, buckets + 1))
        moe_align_block_size(ids, buckets, block, order, experts, total, sums, True, pad_expert_ids=True)
        return order, experts, sums[local + 1 : local + 2]

    return sort


def humming_call(humming: Humming, routed: Routed, all_ids: torch.Tensor) -> Call:
    """`all_ids` numbers the other ranks' experts after this one's."""
    local = humming.model.local_experts
    sort = _sorting_all(routed) if local == routed.all_experts else _sorting_local(routed, all_ids, local)
    return humming.call(routed, sort)


class Marlin:
    """The board's baseline zeroes other ranks' rows, in a further build. This sum needs neither."""

    def __init__(self, weights: Weights, name: str, model: Model) -> None:
        sglang_kernels.require(weights[f"{name}.w13"].device)
        self.model, self.layer = model, marlin_layer(weights, name, model)

    def call(self, routed: Routed) -> Call:
        from sgl_kernel.scalar_type import scalar_types
        from sglang.kernels.ops.moe.moe_wna16_marlin import moe_wna16_marlin_gemm

        model, layer, routes = self.model, self.layer, routed.ids.numel()
        activate, add_up = activation_of(model, routed), weighted_sum_of(routed)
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
