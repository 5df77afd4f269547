"""The launches of SGLang's `fused_marlin_moe` under expert parallelism. That function itself imports the server."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F

from kernelproof.plugin.problem import Data, Weights
from kernelproof.shipped.fp4_experts.cases import Model
from kernelproof.shipped.muse_moe_w4a16.baseline import MARLIN_NAMES, aligned_routes

PART_NAMES = MARLIN_NAMES | {"_bias": "weight_bias"}
HIDDEN_STEP, INNER_STEP = 256, 128  # to which SGLang pads MXFP4 experts, as Marlin takes no N of 2880


def _padded(tensor: torch.Tensor, matrix: str, model: Model) -> torch.Tensor:
    """An MXFP4 matrix's codes, scales or bias."""
    hidden, inner = (model.hidden, -model.hidden % HIDDEN_STEP), (model.inner, -model.inner % INNER_STEP)
    (n, more_n), (k, more_k) = (inner, hidden) if matrix == "w13" else (hidden, inner)
    columns = (0, more_k * tensor.shape[2] // k) if tensor.dim() == 3 else ()
    return F.pad(tensor.unflatten(1, (-1, n)), (*columns, 0, more_n)).flatten(1, 2)


def marlin_layer(weights: Weights, name: str, model: Model) -> Any:
    """As SGLang has it once it is loaded."""
    from sglang.srt.layers.quantization import marlin_utils_fp4

    layer = SimpleNamespace(
        moe_runner_config=SimpleNamespace(is_gated=True),
        intermediate_size_per_partition=model.inner,
        params_dtype=torch.bfloat16,
    )
    for matrix in ("w13", "w2"):
        for ours, theirs in PART_NAMES.items():
            tensor = weights.get(f"{name}.{matrix}{ours}")
            if tensor is not None:
                tensor = _padded(tensor, matrix, model) if model.is_gpt_oss else tensor.clone()
            setattr(layer, f"{matrix}_{theirs}", tensor)
    if model.is_gpt_oss:
        marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(layer)
    else:
        marlin_utils_fp4.prepare_moe_nvfp4_layer_for_marlin(layer, group_size=16)
    return layer


def marlin_experts(layer: Any, model: Model, data: Data) -> torch.Tensor:
    from sgl_kernel.scalar_type import scalar_types
    from sglang.kernels.ops.activation.activation import silu_and_mul
    from sglang.kernels.ops.activation.minimax_m3_swiglu import swiglu_oai_split
    from sglang.kernels.ops.moe.moe_topk_sum import moe_topk_sum
    from sglang.kernels.ops.moe.moe_wna16_marlin import moe_wna16_marlin_gemm

    x, ids, config = data["hidden_states"], data["topk_ids"], data["config"]
    width, inner, routes = 16 * layer.w13_weight.shape[1], 16 * layer.w2_weight.shape[1], ids.numel()  # as padded
    if width > model.hidden:
        x = F.pad(x, (0, width - model.hidden))
    block, order = aligned_routes(ids, model.local_experts, model.experts)

    def gemm(rows: torch.Tensor, matrix: str, n: int) -> torch.Tensor:
        codes, scales, global_scales, bias = (getattr(layer, f"{matrix}_{part}") for part in PART_NAMES.values())
        return moe_wna16_marlin_gemm(
            *(rows, rows.new_empty(routes, n), codes, bias, scales, global_scales, None, None, None, layer.workspace),
            *(*order, data["topk_weights"]),
            moe_block_size=block,
            top_k=routes // len(rows),
            mul_topk_weights=matrix == "w2",
            zero_inactive_output=matrix == "w2",
            is_ep=True,
            b_q_type=scalar_types.float4_e2m1f,
            size_m=len(rows),
            size_n=n,
            size_k=rows.shape[1],
            use_atomic_add=not model.is_gpt_oss,
            use_fp32_reduce=True,
        )

    products, hidden = gemm(x, "w13", 2 * inner), x.new_empty(routes, inner)
    if model.is_gpt_oss:
        swiglu_oai_split(products, config["alpha"], config["up_offset"], config["limit"], out=hidden)
    else:
        silu_and_mul(products, hidden)
    # SGLang sums NVFP4's outputs with another kernel, which its own comments call the slower.
    out = moe_topk_sum(gemm(hidden, "w2", width).view(*ids.shape, -1), torch.empty_like(x))
    return out[:, : model.hidden]  # which SGLang also copies
