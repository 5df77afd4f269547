"""What our attention needs of SGLang's FlashAttention 3 backend: whether a step suits it, and that step's cache."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from muse_kernels.api.attention import KVCache
from muse_kernels.api.checks import BF16, E4M3
from muse_kernels.api.serving.attention import StepCache
from muse_kernels.servers.modules import keep_in, ours_in

BACKEND = "layers.attention.flashattention_backend.FlashAttentionBackend"
BACKEND_CODE = (  # that we read from, or stand in for
    "layers.attention.flashattention_backend.FlashAttentionMetadata",
    f"{BACKEND}.init_forward_metadata",
    f"{BACKEND}.get_paged_mha_kv_cache",
    f"{BACKEND}.forward_decode",
    f"{BACKEND}.forward_extend",
)
SCATTERED_CACHE = "the cache's rows are not contiguous"


class _Tables(NamedTuple):
    """SGLang's lengths and slots, and ours that were made from them."""

    their_lengths: torch.Tensor
    their_slots: torch.Tensor
    lengths: torch.Tensor
    slots: torch.Tensor


@dataclass
class _Step:
    """What the layers of one forward pass share, so that only the first of each pool launches kernels for it.

    Each backend has its own, because micro-batches take turns at the same layers, each on its own backend.
    """

    layer: int = -1  # the latest
    tables: dict[bool, _Tables] = field(default_factory=dict)  # by `is_own_pool`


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


def _new_tables(metadata: Any, their_slots: torch.Tensor) -> _Tables:
    """The rows that pad a graph's batch get nothing cached, and no slot: SGLang keeps its reserved slot 0 clean."""
    their_lengths = metadata.cache_seqlens_int32
    lengths = (their_lengths - metadata.max_seq_len_q).clamp_min_(0)
    slots = their_slots[: len(lengths) * metadata.max_seq_len_q]
    return _Tables(their_lengths, their_slots, lengths, torch.where(slots > 0, slots, -1).long())


def _tables(backend: Any, layer_id: int, is_own_pool: bool, their_slots: torch.Tensor) -> _Tables:
    """Those of an earlier layer, if it was of this pass and was given the very same tensors."""
    metadata, step = backend.forward_metadata, ours_in(backend)
    if step is None or layer_id <= step.layer:  # a new pass, for which SGLang may have refilled the same tensors
        keep_in(backend, step := _Step())
    step.layer, kept = layer_id, step.tables.get(is_own_pool)
    if kept is None or kept.their_lengths is not metadata.cache_seqlens_int32 or kept.their_slots is not their_slots:
        step.tables[is_own_pool] = _new_tables(metadata, their_slots)
    return step.tables[is_own_pool]


def cache_of(backend: Any, layer: Any, batch: Any, unit_scale: torch.Tensor | None) -> StepCache | None:
    """Sliding layers may have a pool of their own."""
    metadata, (k, v) = backend.forward_metadata, backend.get_paged_mha_kv_cache(layer)
    table, slots = metadata.page_table, batch.out_cache_loc
    if is_own_pool := layer.sliding_window_size > -1 and backend.use_sliding_window_kv_pool:
        table, slots = metadata.swa_page_table, metadata.swa_out_cache_loc
    if table is None or slots is None or not all(x.is_contiguous() for x in (k, v, table)):
        return None
    tables = _tables(backend, layer.layer_id, is_own_pool, slots)
    key_scale, value_scale = (
        unit_scale if scale is None or k.dtype == BF16 else scale.detach().float().reshape(())
        for scale in (layer.k_scale, layer.v_scale)
    )
    return StepCache(
        KVCache(k, v, key_scale, value_scale),
        page_table=table[: len(tables.lengths)],
        lengths=tables.lengths,
        slots=tables.slots,
        kv_heads=layer.tp_k_head_num,
        head_dim=layer.head_dim,
    )
