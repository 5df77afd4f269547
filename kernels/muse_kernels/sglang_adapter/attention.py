"""Muse Spark's attention, when it decodes or verifies a chain of drafts with FlashAttention 3 and an FP8 cache."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from muse_kernels.api.attention import HEAD_DIMS, KVCache, PagedAttention
from muse_kernels.api.checks import BF16, E4M3, can_run_on
from muse_kernels.attention.problem import HEAD_NORM_EPSILON

_attention = functools.cache(PagedAttention)


@functools.cache
def _unit_scale(device: torch.device) -> torch.Tensor:
    return torch.ones((), dtype=torch.float32, device=device)


def _is_plain_backend(backend: Any) -> bool:
    if type(backend).__name__ != "FlashAttentionBackend":
        return False
    is_rearranged = backend.kv_index_translator.is_translating or backend._kv_shard_pool or backend.attn_cp_size > 1
    is_special = backend.local_attn_builder or backend.is_prefill_aware_swa or backend.kv_cache_is_mxfp8
    return backend.fa_impl_ver == 3 and backend.kv_cache_dtype == E4M3 and not (is_rearranged or is_special)


def _is_chain(backend: Any, batch: Any, tokens: int) -> bool:
    """Every request has the same number of new tokens, and each of them sees those before it."""
    if batch.forward_mode.is_target_verify():
        fits = backend.topk <= 1 and getattr(batch.spec_info, "ragged_verify_layout", None) is None
    else:
        fits = batch.forward_mode.is_decode() and batch.spec_info is None
    metadata = backend.forward_metadata
    return fits and batch.dcp_kv_mask is None and tokens == len(metadata.cache_seqlens_int32) * metadata.max_seq_len_q


def _cache_of(backend: Any, layer: Any, batch: Any) -> tuple[KVCache, torch.Tensor, torch.Tensor] | None:
    """With its page table and the new tokens' slots. Sliding layers may have a pool of their own."""
    metadata, (k, v) = backend.forward_metadata, backend.get_paged_mha_kv_cache(layer)
    table, slots = metadata.page_table, batch.out_cache_loc
    if layer.sliding_window_size > -1 and backend.use_sliding_window_kv_pool:
        table, slots = metadata.swa_page_table, metadata.swa_out_cache_loc
    if table is None or slots is None or not all(x.is_contiguous() for x in (k, v, table, slots)):
        return None
    scales = (
        _unit_scale(k.device) if x is None else x.detach().float().reshape(()) for x in (layer.k_scale, layer.v_scale)
    )
    return KVCache(k, v, *scales), table, slots


def forward(
    original: Callable[..., torch.Tensor],
    module: Any,
    positions: torch.Tensor,
    hidden_states: torch.Tensor,
    forward_batch: Any,
) -> torch.Tensor:
    from sglang.srt.model_executor.forward_context import get_attn_backend

    tokens, layer, found = len(hidden_states), module.attn, None
    fits = not torch.compiler.is_compiling() and tokens and hidden_states.dtype == BF16
    fits = fits and module.head_dim in HEAD_DIMS and module.norm_eps == HEAD_NORM_EPSILON.value and not layer.logit_cap
    if fits and can_run_on(hidden_states.device) and _is_plain_backend(backend := get_attn_backend()):
        found = _cache_of(backend, layer, forward_batch) if _is_chain(backend, forward_batch, tokens) else None
    if not found:
        return original(module, positions, hidden_states, forward_batch)

    (cache, table, slots), metadata = found, backend.forward_metadata
    attention = _attention(
        q_heads=module.num_heads,
        kv_heads=module.num_kv_heads,
        head_dim=module.head_dim,
        window=layer.sliding_window_size + 1,
        rope_theta=float(module.rotary_emb.base) if module.rotary_emb else 0.0,
        score_scale=layer.scaling,
    )
    # The rows that pad a graph's batch become requests with nothing cached, which write to the reserved slot.
    lengths = (metadata.cache_seqlens_int32 - metadata.max_seq_len_q).clamp_min_(0)
    qkv = module.qkv_proj(hidden_states)[0].view(len(lengths), metadata.max_seq_len_q, -1)
    attended = attention(qkv, cache, page_table=table[: len(lengths)], lengths=lengths, slots=slots[:tokens].long())
    return module.o_proj(attended.flatten(0, 1))[0]


HOOKS = {"models.muse_spark.MuseSpark1xAttention.forward": forward}
