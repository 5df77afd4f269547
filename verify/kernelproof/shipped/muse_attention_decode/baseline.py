"""SGLang's gated attention: its QK-norm kernel, the cache store, FlashAttention 3, and its norm-and-gate kernel."""

from typing import Any

import torch

from kernelproof.plugin.problem import Data, NotInstalled
from kernelproof.shipped.challenge import sglang_kernels
from kernelproof.shipped.muse_attention_decode.cases import HEAD_DIM
from kernelproof.shipped.muse_attention_decode.reference import E4M3, rope_angles

ROPE_TABLE_POSITIONS = 2**21


def scheduler_metadata(data: Data) -> torch.Tensor | None:
    """FA3's tile schedule, which SGLang makes outside the timed step, for single tokens on full layers."""
    config, requests, (_, page, kv_heads, head_dim) = data["config"], len(data["seq_lens"]), data["k_cache"].shape
    if config["window"] or config["q_len"] != 1 or not data["seq_lens"].is_cuda:
        return None
    try:
        sglang_kernels.require(data["seq_lens"].device)
    except NotInstalled:
        return None
    from sgl_kernel.flash_attn import get_scheduler_metadata

    return get_scheduler_metadata(
        batch_size=requests,
        max_seqlen_q=1,
        max_seqlen_k=int(data["cache_seqlens"].max()),
        num_heads=config["num_q_heads"],
        num_heads_k=kv_heads,
        headdim=head_dim,
        cache_seqlens=data["cache_seqlens"],
        qkv_dtype=data["k_cache"].dtype,
        cu_seqlens_q=data["cu_seqlens_q"],
        page_size=page,
        causal=True,
        num_splits=0,
    )


class FlashAttention:
    def __init__(self) -> None:
        self.norms: dict[tuple[int, int], Any] = {}
        self.rope_tables: dict[float, torch.Tensor] = {}

    def _normalised(self, qkv: torch.Tensor, data: Data) -> tuple[torch.Tensor, torch.Tensor]:
        from sglang.kernels.ops.attention.muse_spark_qk_norm_rope_store import FusedQKNorm

        config = data["config"]
        heads, theta = (config["num_q_heads"], config["num_kv_heads"]), config["rope_theta"]
        if heads not in self.norms:
            self.norms[heads] = FusedQKNorm(head_dim=HEAD_DIM, num_q_heads=heads[0], num_kv_heads=heads[1], eps=1e-5)
        if not theta:
            return self.norms[heads](qkv)
        if theta not in self.rope_tables:
            angles = rope_angles(torch.arange(ROPE_TABLE_POSITIONS, device=qkv.device), theta)
            self.rope_tables[theta] = torch.cat([angles.cos(), angles.sin()], dim=1)
        return self.norms[heads](qkv, data["positions"], self.rope_tables[theta])

    def __call__(self, qkv: torch.Tensor, data: Data) -> torch.Tensor:
        """`qkv [tokens, width]` -> `[tokens, query heads * 64]`."""
        from sgl_kernel.flash_attn import flash_attn_with_kvcache
        from sglang.kernels.ops.kvcache.kvcache import store_cache
        from sglang.kernels.ops.layernorm.muse_spark_norm_gate_jit import rms_norm_gate

        config = data["config"]
        q_width, kv_width = config["num_q_heads"] * HEAD_DIM, config["num_kv_heads"] * HEAD_DIM
        _, _, v, gate = qkv.split([q_width, kv_width, kv_width, q_width], dim=1)
        q, k = self._normalised(qkv, data)
        descales = {}
        if config["kv_scale"] != 1:
            k, v = k / data["k_scale"], v / data["v_scale"]
            descales = {
                f"{x}_descale": data[f"{x}_scale"].expand(config["batch"], config["num_kv_heads"]) for x in "kv"
            }
        rows = (
            x.view(torch.uint8).view(-1, kv_width) for x in (k.to(E4M3), v.to(E4M3), data["k_cache"], data["v_cache"])
        )
        store_cache(*rows, data["cache_loc"], reserved_skip_index=-1)  # row 0 is a live row here
        attended = flash_attn_with_kvcache(
            q=q.to(E4M3).view(len(qkv), -1, HEAD_DIM),
            k_cache=data["k_cache"],
            v_cache=data["v_cache"],
            page_table=data["page_table"],
            cache_seqlens=data["cache_seqlens"],
            cu_seqlens_q=data["cu_seqlens_q"],
            scheduler_metadata=data["scheduler_metadata"],
            max_seqlen_q=config["q_len"],
            softmax_scale=config["sm_scale"] * config["qk_scale_factor"],
            causal=True,
            window_size=(config["window"] - 1, 0) if config["window"] else (-1, -1),
            **descales,
        )
        return rms_norm_gate(attended.view(-1, q_width), gate, None, head_dim=HEAD_DIM, eps=1e-5, has_norm=True)


def fused_verify(data: Data) -> torch.Tensor | None:
    """The peer: SGLang's one-launch CUDA kernel, which serves only blocks of eight draft tokens."""
    from sglang.kernels.ops.attention.muse_spark_verify_sm90 import verify_attention

    if data["config"]["q_len"] != 8:
        return None
    names = ("qkv", "cache_seqlens", "cache_loc", "k_cache", "v_cache", "page_table", "config")
    return verify_attention(*(data[name] for name in names)).view(*data["qkv"].shape[:2], -1)
