"""Any model's ordinary attention, when it decodes or verifies drafts on vLLM's FlashAttention backend.

vLLM stores the new keys and values first, and it keeps every batch that has a longer query. It calls the attention
inside an operator of its own, so `torch.compile` never sees ours.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from muse_kernels.api.attention import HEAD_DIMS, KVCache
from muse_kernels.api.checks import BF16, FP16
from muse_kernels.api.gqa import MOST_RAGGED_TOKENS, paged_gqa
from muse_kernels.servers.modules import keep_in, ours_in
from muse_kernels.servers.obstacles import Obstacle, obstacle_among
from muse_kernels.servers.vllm.classes import class_name
from muse_kernels.servers.vllm.compile_cache import note_change

LAYER = "model_executor.layers.attention.attention.Attention"
BACKEND = "v1.attention.backends.flash_attn"
E4M3_CACHES = ("fp8", "fp8_e4m3")


class _Lengths(NamedTuple):
    """The requests' numbers of cached tokens, and what they were worked out from."""

    layer: int  # the latest that used them
    totals: torch.Tensor
    starts: torch.Tensor
    cached: torch.Tensor


def _cached_lengths(layer: int, metadata: Any) -> torch.Tensor:
    """vLLM's lengths count the new tokens, and ours do not. Only a pass's first layer launches kernels for that.

    They are kept in the pass's context, because vLLM refills the same tensors and metadata for later passes.
    """
    from vllm.forward_context import get_forward_context

    context, totals, starts = get_forward_context(), metadata.seq_lens, metadata.query_start_loc
    kept = ours_in(context)
    is_fresh = kept and kept.layer < layer and kept.totals.is_set_to(totals) and kept.starts.is_set_to(starts)
    cached = kept.cached if is_fresh else totals[: len(starts) - 1] - starts.diff()
    keep_in(context, _Lengths(layer, totals, starts, cached))
    return cached


class Forward:
    """In the place of the `forward` of one layer's backend. `number` counts the model's layers in order."""

    def __init__(self, original: Callable[..., torch.Tensor], number: int, most_new: int) -> None:
        self.original, self.number, self.most_new = original, number, most_new

    def __call__(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Any,
        output: torch.Tensor,
        unquantized_query: torch.Tensor | None = None,
        **output_scales: torch.Tensor | None,
    ) -> torch.Tensor:
        q, metadata = query if unquantized_query is None else unquantized_query, attn_metadata
        # In a graph, `max_query_len` is the most that any replay may have.
        is_short = metadata is not None and metadata.causal is True and metadata.max_query_len <= self.most_new
        is_plain = q.dtype == output.dtype == layer.dtype and all(scale is None for scale in output_scales.values())
        if not (is_short and is_plain):
            return self.original(layer, query, key, value, kv_cache, metadata, output, **output_scales)

        backend, lengths, tokens = layer.impl, _cached_lengths(self.number, metadata), metadata.num_actual_tokens
        keys, values = kv_cache.transpose(1, 2).chunk(2, dim=3)  # from `[pages, heads, page size, key | value]`
        scales = (layer._k_scale, layer._v_scale) if layer.kv_cache_dtype in E4M3_CACHES else ()
        paged_gqa(
            q[:tokens],
            None,
            None,
            KVCache(keys, values, *scales),
            page_table=metadata.block_table[: len(lengths)],
            lengths=lengths,
            starts=metadata.query_start_loc,
            most_new=1 if metadata.max_query_len == 1 else self.most_new,  # each number compiles a kernel
            scale=backend.scale,
            window=backend.sliding_window[0] + 1,
            soft_cap=backend.logits_soft_cap,
            sinks=backend.sinks,
            out=output[:tokens],
        )
        return output


def _obstacle(layer: Any) -> str | None:
    if class_name(layer) != LAYER or layer.attn_type != "decoder":
        return f"their kind is {type(layer).__name__}, not plain causal attention"
    if (
        class_name(layer.impl) != f"{BACKEND}.FlashAttentionImpl"
        or layer.attn_backend.__name__ != "FlashAttentionBackend"
    ):
        return f"the backend is {layer.attn_backend.__name__} (--attention-backend FLASH_ATTN)"
    if layer.head_size not in HEAD_DIMS or layer.head_size_v != layer.head_size:
        return f"their heads do not have one of the sizes {HEAD_DIMS}"
    if layer.impl.alibi_slopes is not None:
        return "they use ALiBi"
    if layer.dtype not in (BF16, FP16):
        return "their activations are neither BF16 nor FP16"
    if layer.kv_cache_torch_dtype != layer.dtype and layer.kv_cache_dtype not in E4M3_CACHES:
        return f"their cache is {layer.kv_cache_dtype}"
    return None


def adopt(model: torch.nn.Module, config: Any) -> Obstacle:
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

    if not (layers := [module for module in model.modules() if isinstance(module, AttentionLayerBase)]):
        return "the model has no attention with a cache"
    most_new = min(1 + config.num_speculative_tokens, MOST_RAGGED_TOKENS)
    obstacles = list(map(_obstacle, layers))
    for number, (layer, obstacle) in enumerate(zip(layers, obstacles, strict=True)):
        if not obstacle:
            layer.impl.forward = Forward(layer.impl.forward, number, most_new)
            layer.impl.requires_unquantized_query = True  # with an FP8 cache, vLLM rounds the queries to FP8 too
            note_change(f"attention {layer.layer_name}")
    return obstacle_among(obstacles)


HOOKS: dict[str, Callable[..., Any]] = {}
RELIES_ON = (
    *(f"{LAYER}.__init__", f"{LAYER}.forward"),
    "model_executor.layers.attention.attention.unified_attention_with_output",
    *(f"{BACKEND}.FlashAttentionImpl", f"{BACKEND}.FlashAttentionMetadata"),
    f"{BACKEND}.FlashAttentionMetadataBuilder.build",
    "forward_context.set_forward_context",
    "v1.worker.gpu.cudagraph_utils.prepare_inputs_to_capture",
)
