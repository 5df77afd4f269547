"""Muse Spark's attention, when it decodes or verifies a chain of drafts with FlashAttention 3 and an FP8 cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from muse_kernels.api.checks import BF16
from muse_kernels.api.serving.attention import GatedAttention, serves_gated_attention
from muse_kernels.servers.modules import keep_in, modules_named, ours_in
from muse_kernels.servers.sglang import SGLANG
from muse_kernels.servers.sglang.fa3_backend import (
    BACKEND_CODE,
    SCATTERED_CACHE,
    backend_obstacle,
    batch_obstacle,
    cache_of,
)
from muse_kernels.servers.sglang.linear import packed_of


class _Adopted(NamedTuple):
    attention: GatedAttention
    unit_scale: torch.Tensor


def adopt(model: torch.nn.Module) -> str | None:
    modules = modules_named(model, "MuseSpark1xAttention")
    if not modules:
        return "the model is not Muse Spark"
    first, weight = modules[0], modules[0].qkv_proj.weight
    if weight.dtype != BF16 or not serves_gated_attention(first.head_dim, first.norm_eps):
        return "its dtype, heads or norms are not configured as Muse Spark's"
    unit_scale = weight.new_ones((), dtype=torch.float32)
    for module in modules:
        attention = GatedAttention(
            head_dim=module.head_dim,
            window=module.attn.sliding_window_size + 1,
            rope_theta=float(module.rotary_emb.base) if module.rotary_emb else 0.0,
            score_scale=module.attn.scaling,
            device=weight.device,
        )
        keep_in(module, _Adopted(attention, unit_scale))
    return None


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
        if not (obstacle := backend_obstacle(backend) or batch_obstacle(backend, forward_batch, tokens)):
            cache = cache_of(backend, module.attn, forward_batch, ours.unit_scale)
        SGLANG.report("attention", None if cache else obstacle or SCATTERED_CACHE)
    if not cache:
        return original(module, positions, hidden_states, forward_batch, *rest)

    qkv = module.qkv_proj(hidden_states)[0]
    attended = ours.attention(qkv, cache, produced_by=packed_of(module.qkv_proj.weight))
    return module.o_proj(attended)[0]


HOOKS = {"models.muse_spark.MuseSpark1xAttention.forward": forward}
RELIES_ON = (*BACKEND_CODE, "models.muse_spark.MuseSpark1xAttention.__init__")
