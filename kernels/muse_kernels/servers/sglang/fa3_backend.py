"""What our attention needs of SGLang's FlashAttention 3 backend: whether a step suits it, and that step's cache."""

from dataclasses import dataclass, field
from typing import Any

import torch

from muse_kernels.api.attention import KVCache
from muse_kernels.api.checks import BF16, E4M3
from muse_kernels.api.serving.attention import StepCache

SCATTERED_CACHE = "the cache's rows are not contiguous"


@dataclass
class Step:
    """What the layers of one forward pass share, so that only the first of each pool launches kernels for it."""

    layer: int = -1  # the latest
    tables: dict[bool, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)  # by `is_own_pool`


def backend_obstacle(backend: Any, cache_dtypes: tuple[torch.dtype, ...] = (E4M3,)) -> str | None:
    if type(backend).__name__ != "FlashAttentionBackend" or backend.fa_impl_ver != 3:
        return "the backend is not plain FlashAttention 3 (--attention-backend fa3)"
    if backend.kv_cache_dtype not in cache_dtypes or backend.kv_cache_is_mxfp8:
        return "the cache is not E4M3 (--kv-cache-dtype fp8_e4m3)"
    ids = backend.runner_ids if hasattr(backend, "runner_ids") else backend.kv_index_translator  # as 0.5.23 calls it
    if ids.is_translating or backend._kv_shard_pool or backend.attn_cp_size > 1:
        return "the cache is unified or sharded"
    return "the window is no plain sliding one" if backend.local_attn_builder or backend.is_prefill_aware_swa else None


def batch_obstacle(backend: Any, batch: Any, tokens: int) -> str | None:
    """Every request must have the same number of new tokens, each of which sees those before it."""
    if batch.forward_mode.is_target_verify():
        is_chain = backend.topk <= 1 and getattr(batch.spec_info, "ragged_verify_layout", None) is None
    else:
        is_chain = batch.spec_info is None
    metadata = backend.forward_metadata
    if not is_chain or tokens != len(metadata.cache_seqlens_int32) * metadata.max_seq_len_q:
        return "the drafts are no chains of one length"
    return None if batch.dcp_kv_mask is None else "the context is split among ranks"


def _lengths_and_slots(metadata: Any, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows that pad a graph's batch get nothing cached, and no slot: SGLang keeps its reserved slot 0 clean."""
    lengths = (metadata.cache_seqlens_int32 - metadata.max_seq_len_q).clamp_min_(0)
    return lengths, torch.where(slots > 0, slots, -1).long()


def cache_of(backend: Any, layer: Any, batch: Any, step: Step, unit_scale: torch.Tensor | None) -> StepCache | None:
    """Sliding layers may have a pool of their own."""
    metadata, (k, v) = backend.forward_metadata, backend.get_paged_mha_kv_cache(layer)
    table, slots = metadata.page_table, batch.out_cache_loc
    if is_own_pool := layer.sliding_window_size > -1 and backend.use_sliding_window_kv_pool:
        table, slots = metadata.swa_page_table, metadata.swa_out_cache_loc
    if table is None or slots is None or not all(x.is_contiguous() for x in (k, v, table)):
        return None
    if layer.layer_id <= step.layer:  # a new pass has begun
        step.tables.clear()
    step.layer, requests = layer.layer_id, len(metadata.cache_seqlens_int32)
    if is_own_pool not in step.tables:
        step.tables[is_own_pool] = _lengths_and_slots(metadata, slots[: requests * metadata.max_seq_len_q])
    key_scale, value_scale = (
        unit_scale if scale is None or k.dtype == BF16 else scale.detach().float().reshape(())
        for scale in (layer.k_scale, layer.v_scale)
    )
    lengths, slots = step.tables[is_own_pool]
    return StepCache(
        KVCache(k, v, key_scale, value_scale),
        page_table=table[:requests],
        lengths=lengths,
        slots=slots,
        kv_heads=layer.tp_k_head_num,
        head_dim=layer.head_dim,
    )
