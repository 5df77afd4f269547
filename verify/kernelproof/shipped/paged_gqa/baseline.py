"""What SGLang's FlashAttention 3 backend launches to decode or verify: its cache store, and the attention."""

import torch

from kernelproof.plugin.problem import Data
from kernelproof.shipped.muse_attention_decode.reference import E4M3


def flash_attention(data: Data) -> torch.Tensor:
    from sgl_kernel.flash_attn import flash_attn_with_kvcache
    from sglang.kernels.ops.kvcache.kvcache import store_cache

    (q, k, v), window, descales = (data[x].flatten(0, 1) for x in "qkv"), data["config"]["window"], {}
    if data["k_cache"].dtype == E4M3:
        q, k, v = q.to(E4M3), (k / data["k_scale"]).to(E4M3), (v / data["v_scale"]).to(E4M3)
        descales = {f"{x}_descale": data[f"{x}_scale"].expand(len(data["q"]), k.shape[1]) for x in "kv"}
    rows = (x.view(torch.uint8).flatten(-2).flatten(0, -2) for x in (k, v, data["k_cache"], data["v_cache"]))
    store_cache(*rows, data["cache_loc"], reserved_skip_index=-1)  # row 0 is a live row here
    return flash_attn_with_kvcache(
        q=q,
        max_seqlen_q=data["q"].shape[1],
        softmax_scale=data["config"]["sm_scale"],
        causal=True,
        window_size=(window - 1, 0) if window else (-1, -1),
        **{name: data[name] for name in ("k_cache", "v_cache", "page_table", "cache_seqlens", "cu_seqlens_q")},
        **{name: data[name] for name in ("scheduler_metadata", "sinks")},
        **descales,
    ).view(data["q"].shape)
