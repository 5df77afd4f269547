"""Muse Spark's attention, when it decodes or verifies a chain of drafts with FlashAttention 3 and an FP8 cache."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from muse_kernels.api.attention import HEAD_DIMS, checked_cache, settle_rope
from muse_kernels.api.checks import BF16, E4M3
from muse_kernels.api.streams import launching_on
from muse_kernels.attention.attention import gated_attention
from muse_kernels.attention.problem import HEAD_NORM_EPSILON, AttentionRule, PagedCache
from muse_kernels.projections.packed import has_rows
from muse_kernels.sglang_adapter.linear import packed_of
from muse_kernels.sglang_adapter.modules import keep_in, modules_named, ours_in
from muse_kernels.sglang_adapter.served import report


@dataclass
class _Step:
    """What the layers of one forward pass share, so that only the first of each pool launches kernels for it."""

    layer: int = -1  # the latest
    tables: dict[bool, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)  # by `is_own_pool`


class _Adopted(NamedTuple):
    rule: AttentionRule
    step: _Step
    unit_scale: torch.Tensor


def adopt(model: torch.nn.Module) -> str | None:
    modules, step = modules_named(model, "MuseSpark1xAttention"), _Step()
    if not modules:
        return "the model is not Muse Spark"
    first, weight = modules[0], modules[0].qkv_proj.weight
    if weight.dtype != BF16 or first.head_dim not in HEAD_DIMS or first.norm_eps != HEAD_NORM_EPSILON.value:
        return "its dtype, heads or norms are not configured as Muse Spark's"
    unit_scale = weight.new_ones((), dtype=torch.float32)
    for module in modules:
        theta = float(module.rotary_emb.base) if module.rotary_emb else 0.0
        settle_rope(theta, module.head_dim, weight.device)
        rule = AttentionRule(module.attn.sliding_window_size + 1, theta, module.attn.scaling)
        keep_in(module, _Adopted(rule, step, unit_scale))
    return None


def _backend_obstacle(backend: Any) -> str | None:
    if type(backend).__name__ != "FlashAttentionBackend" or backend.fa_impl_ver != 3:
        return "the backend is not plain FlashAttention 3 (--attention-backend fa3)"
    if backend.kv_cache_dtype != E4M3 or backend.kv_cache_is_mxfp8:
        return "the cache is not E4M3 (--kv-cache-dtype fp8_e4m3)"
    ids = backend.runner_ids if hasattr(backend, "runner_ids") else backend.kv_index_translator  # as 0.5.23 calls it
    if ids.is_translating or backend._kv_shard_pool or backend.attn_cp_size > 1:
        return "the cache is unified or sharded"
    return "the window is no plain sliding one" if backend.local_attn_builder or backend.is_prefill_aware_swa else None


def _batch_obstacle(backend: Any, batch: Any, tokens: int) -> str | None:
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


def _cache_of(backend: Any, layer: Any, batch: Any, ours: _Adopted) -> PagedCache | None:
    """Sliding layers may have a pool of their own."""
    metadata, step, (k, v) = backend.forward_metadata, ours.step, backend.get_paged_mha_kv_cache(layer)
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
        ours.unit_scale if scale is None else scale.detach().float().reshape(())
        for scale in (layer.k_scale, layer.v_scale)
    )
    cache = PagedCache(k, v, key_scale, value_scale, table[:requests], *step.tables[is_own_pool])
    return checked_cache(cache, layer.tp_k_head_num, layer.head_dim, requests, len(cache.new_rows), k.device)


def forward(
    original: Callable[..., torch.Tensor],
    module: Any,
    positions: torch.Tensor,
    hidden_states: torch.Tensor,
    forward_batch: Any,
    *rest: Any,
) -> torch.Tensor:
    from sglang.srt.model_executor.forward_context import get_attn_backend

    ours, mode, tokens, cache = ours_in(module), forward_batch.forward_mode, len(hidden_states), None
    if ours and tokens and (mode.is_decode() or mode.is_target_verify()):
        backend = get_attn_backend()
        if not (obstacle := _backend_obstacle(backend) or _batch_obstacle(backend, forward_batch, tokens)):
            cache = _cache_of(backend, module.attn, forward_batch, ours)
        report("attention", None if cache else obstacle or "the cache's rows are not contiguous")
    if not cache:
        return original(module, positions, hidden_states, forward_batch, *rest)

    qkv = module.qkv_proj(hidden_states)[0].unflatten(0, (len(cache.lengths), -1))
    # Our own product waits for the kernels before it, so the keys can be fetched while it runs.
    is_cache_ready = bool((packed := packed_of(module.qkv_proj.weight)) and not has_rows(packed))
    with launching_on(qkv.device):
        attended = gated_attention(qkv, cache, ours.rule, is_cache_ready)
    return module.o_proj(attended.flatten(0, 1))[0]


HOOKS = {"models.muse_spark.MuseSpark1xAttention.forward": forward}
