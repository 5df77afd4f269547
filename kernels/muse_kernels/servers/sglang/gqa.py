"""Any model's ordinary attention, when it decodes or verifies a chain of drafts on the FlashAttention 3 backend."""

from collections.abc import Callable
from typing import Any

import torch

from muse_kernels.api.attention import HEAD_DIMS
from muse_kernels.api.checks import BF16, E4M3
from muse_kernels.api.serving.attention import ordinary_attention
from muse_kernels.servers.modules import keep_in, modules_named, ours_in
from muse_kernels.servers.obstacles import Obstacle, obstacle_among
from muse_kernels.servers.sglang import SGLANG
from muse_kernels.servers.sglang.fa3_backend import (
    BACKEND,
    BACKEND_CODE,
    SCATTERED_CACHE,
    backend_obstacle,
    batch_obstacle,
    cache_of,
)

ORDINARY = f"causal attention with heads of a size in {HEAD_DIMS}"
PLAIN_POOLS = ("MHATokenToKVPool", "SWAKVPool")  # the others do more than write a row when they store


def _is_ordinary(layer: Any) -> bool:
    is_causal = layer.attn_type.name == "DECODER" and not layer.is_cross_attention
    has_extras = getattr(layer, "out_dtype", None) or getattr(layer, "window_anchor_at_start", False)
    return is_causal and not has_extras and layer.head_dim == layer.v_head_dim and layer.head_dim in HEAD_DIMS


def adopt(model: torch.nn.Module) -> Obstacle:
    layers = modules_named(model, "RadixAttention")
    for layer in layers:
        keep_in(layer, _is_ordinary(layer))
    if not any(map(ours_in, layers)):
        return f"the model has no {ORDINARY}"
    return obstacle_among([None if ours_in(layer) else f"they have no {ORDINARY}" for layer in layers])


def _call_obstacle(backend: Any, tensors: list[torch.Tensor], options: dict[str, Any]) -> str | None:
    if backend.use_mla or type(backend.token_to_kv_pool).__name__ not in PLAIN_POOLS:
        return f"the cache is a {type(backend.token_to_kv_pool).__name__}"
    if any(tensor.dtype != BF16 for tensor in tensors):
        return "the queries, keys or values are not BF16"
    unknown = (name for name, value in options.items() if name != "sinks" and value is not None and value is not False)
    return next((f"the model passes {name}" for name in unknown), None)


def forward(
    original: Callable[..., Any],
    backend: Any,
    q: torch.Tensor,
    k: torch.Tensor | None,
    v: torch.Tensor | None,
    layer: Any,
    forward_batch: Any,
    save_kv_cache: bool = True,
    **options: Any,
) -> Any:
    is_adopted, mode, cache = ours_in(layer), forward_batch.forward_mode, None
    # A model's RoPE may have stored them already.
    new = (k, v) if save_kv_cache and k is not None and v is not None else None
    if is_adopted and len(q) and (mode.is_decode() or mode.is_target_verify()):
        obstacle = backend_obstacle(backend, (E4M3, BF16)) or _call_obstacle(backend, [q, *(new or ())], options)
        if not (obstacle := obstacle or batch_obstacle(backend, forward_batch, len(q))):
            cache = cache_of(backend, layer, forward_batch, unit_scale=None)
        SGLANG.report("gqa", None if cache else obstacle or SCATTERED_CACHE)
    if not cache:
        return original(backend, q, k, v, layer, forward_batch, save_kv_cache=save_kv_cache, **options)

    out = ordinary_attention(
        q,
        new,
        cache,
        scale=layer.scaling,
        window=layer.sliding_window_size + 1,
        soft_cap=layer.logit_cap or 0.0,
        sinks=options.get("sinks"),
    )
    destination = getattr(forward_batch, "_attn_output", None)
    return out if destination is None else destination.view_as(out).copy_(out)


HOOKS = {f"{BACKEND}.forward_decode": forward, f"{BACKEND}.forward_extend": forward}
RELIES_ON = BACKEND_CODE
