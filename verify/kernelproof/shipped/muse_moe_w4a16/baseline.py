"""SGLang's NVFP4 experts: two Marlin GEMMs with its alignment, SwiGLU and post-norm kernels."""

from types import SimpleNamespace

import torch

from kernelproof.plugin.problem import Weights
from kernelproof.shipped.muse_moe_w4a16.cases import EXPERTS, LOCAL_EXPERTS, TOP_K, WIDTH

MARLIN_NAMES = {"": "weight", "_sf": "weight_scale", "_gs": "weight_scale_2"}
FUSED_FINISH_TOKENS = 32
SMALL_ALIGN_ROUTES = 64
PEER_MAX_TOKENS = 1024


def _local_id_map(device: torch.device) -> torch.Tensor:
    ids = torch.arange(EXPERTS, device=device, dtype=torch.int32)
    return torch.where(ids < LOCAL_EXPERTS, ids, -1)


def aligned_routes(local_ids: torch.Tensor, local_experts: int, experts: int) -> tuple[int, tuple[torch.Tensor, ...]]:
    """The size of Marlin's blocks of routes, and the routes sorted into them."""
    from sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size import moe_align_block_size

    routes = local_ids.numel()
    block = next((size for size in (8, 16, 32, 48) if routes / local_experts / size < 0.9), 64)
    # pad_expert_ids selects the JIT build of the aligner, which needs no more of sgl_kernel than FA3 does.
    return block, moe_align_block_size(local_ids, block, experts, pad_expert_ids=routes > SMALL_ALIGN_ROUTES)


class MarlinExperts:
    def __init__(self, weights: Weights, post_norm: torch.Tensor) -> None:
        from sglang.srt.layers.quantization.marlin_utils_fp4 import prepare_moe_nvfp4_layer_for_marlin

        self.layer = SimpleNamespace(
            moe_runner_config=SimpleNamespace(is_gated=True),
            intermediate_size_per_partition=WIDTH,
            params_dtype=torch.bfloat16,
            **{
                f"{matrix}_{theirs}": weights[matrix + ours][:LOCAL_EXPERTS].clone()
                for matrix in ("w13", "w2")
                for ours, theirs in MARLIN_NAMES.items()
            },
        )
        prepare_moe_nvfp4_layer_for_marlin(self.layer, group_size=16)
        self.to_local = _local_id_map(post_norm.device)
        self.gain = (1 + post_norm.float()).bfloat16()

    def __call__(self, x: torch.Tensor, ids: torch.Tensor, route_weights: torch.Tensor) -> torch.Tensor:
        from sgl_kernel.scalar_type import scalar_types
        from sglang.kernels.ops.activation.activation import silu_and_mul
        from sglang.kernels.ops.moe.moe_wna16_marlin import moe_wna16_marlin_gemm
        from sglang.kernels.ops.moe.muse_spark_post_expert_finalize_triton import fused_post_expert_norm_weighted_sum

        tokens, routes, local = len(x), ids.numel(), self.to_local[ids]
        block, order = aligned_routes(local, LOCAL_EXPERTS, EXPERTS)

        def gemm(rows: torch.Tensor, matrix: str, out: torch.Tensor, top_k: int) -> torch.Tensor:
            codes, scales, global_scales = (getattr(self.layer, f"{matrix}_{n}").data for n in MARLIN_NAMES.values())
            return moe_wna16_marlin_gemm(
                *(rows, out, codes, None, scales, global_scales, None, None, None, self.layer.workspace),
                *(*order, route_weights),
                moe_block_size=block,
                top_k=top_k,
                mul_topk_weights=False,
                is_ep=True,
                b_q_type=scalar_types.float4_e2m1f,
                size_m=len(rows),
                size_n=out.shape[1],
                size_k=WIDTH,
                use_fp32_reduce=True,
            )

        products, hidden = x.new_empty(routes, 2 * WIDTH), x.new_empty(routes, WIDTH)
        silu_and_mul(gemm(x, "w13", products, TOP_K), hidden, expert_ids=local.view(-1), expert_step=1)
        y = gemm(hidden, "w2", products.view(-1, WIDTH)[:routes], 1).view(tokens, TOP_K, WIDTH)
        if tokens < FUSED_FINISH_TOKENS:  # the challenge's commit masks the rows and finishes in eager PyTorch
            y = torch.where((local >= 0)[..., None], y, 0)
            return fused_post_expert_norm_weighted_sum(y, route_weights, self.gain)
        return fused_post_expert_norm_weighted_sum(y, route_weights, self.gain, slot_expert_ids=local)


class FusedExperts:
    """The peer: the one-launch CUDA kernel of SGLang's later releases."""

    def __init__(self, weights: Weights, post_norm: torch.Tensor) -> None:
        from sglang.kernels.ops.moe import muse_spark_nvfp4_w4a16_moe as moe

        moe.init_runtime(post_norm.device, PEER_MAX_TOKENS)
        self.run = moe.nvfp4_w4a16_moe_with_post_norm
        self.matrices = []
        for name in ("w13", "w2"):
            codes, scales, global_scales = (weights[name + part][:LOCAL_EXPERTS] for part in MARLIN_NAMES)
            self.matrices += [moe.repack_nvfp4_experts(codes, scales, name == "w13"), global_scales]
        self.gain = 1 + post_norm.float()

    def __call__(self, x: torch.Tensor, ids: torch.Tensor, route_weights: torch.Tensor) -> torch.Tensor:
        return self.run(x, ids, route_weights, *self.matrices, self.gain)
