"""One GPU's share of a Muse Spark decoder layer."""

from typing import Any

import torch

from muse_kernels.api.attention import ROPE_TAGS, KVCache, PagedAttention, cache_arguments, checked_cache, settle_rope
from muse_kernels.api.checks import BF16, FP32, require_hopper, require_input, require_weight
from muse_kernels.api.eager import replayed_operator
from muse_kernels.api.experts import Nvfp4Experts
from muse_kernels.api.prepared import PreparedModule, unpacked
from muse_kernels.api.saved import Saved, put_layer, take_layer
from muse_kernels.api.streams import launching_on
from muse_kernels.attention.problem import AttentionRule, PagedCache
from muse_kernels.layer.decoder import decoder_layer, prepare_layer

ATTENTION_SETTINGS = "q_heads", "kv_heads", "head_dim", "window", "rope_theta", "score_scale"


def _empty_outputs(stream: torch.Tensor, top_k: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    ids = stream.new_empty(*stream.shape[:2], top_k, dtype=torch.int32)
    return torch.empty_like(stream, dtype=BF16), torch.empty_like(stream), ids


def _layer(
    x: torch.Tensor,
    stream: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    k_scale: torch.Tensor,
    v_scale: torch.Tensor,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
    slots: torch.Tensor,
    weights: list[torch.Tensor],
    layout: str,
    top_k: int,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    parts, device = unpacked(weights, layout), weights[0].device
    _, kv_heads, head_dim, window, rope_theta, score_scale = (parts[name] for name in ATTENTION_SETTINGS)
    require_input("x", x, BF16, ("requests", "new tokens", weights[0].shape[2]), device, is_read_in_vectors=True)
    require_input("stream", stream, FP32, x.shape, device, is_read_in_vectors=True)
    require_hopper("x", device)
    (requests, q_len, _), cache = x.shape, PagedCache(k, v, k_scale, v_scale, page_table, lengths, slots)
    cache = checked_cache(cache, kv_heads, head_dim, requests, requests * q_len, device)
    if not x.numel():
        return _empty_outputs(stream, top_k)
    with launching_on(device):
        settle_rope(rope_theta, head_dim, device)
        rule, rows = AttentionRule(window, rope_theta, score_scale), (x.flatten(0, 1), stream.flatten(0, 1))
        next_x, next_stream, ids = decoder_layer(*rows, cache, rule, parts["first_expert"], parts["layer"])
    return next_x.view(x.shape), next_stream.view(x.shape), ids.view(requests, q_len, top_k)


decoder_layer_op, _call_layer = replayed_operator("decoder_layer", _layer, mutates_args=("k", "v"), tags=ROPE_TAGS)


@decoder_layer_op.register_fake
def _fake_outputs(_x: torch.Tensor, stream: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, ...]:
    return _empty_outputs(stream, rest[-1])


def _check_weights(
    weights: dict[str, Any], settings: dict[str, Any], experts: dict[str, Any], device: torch.device
) -> None:
    require_weight("router", weights["router"], FP32, ("all experts", "hidden"), device)
    (count, hidden), width = weights["router"].shape, experts["hidden"]
    if (needed := max(experts["first_expert"] + experts["count"], experts["top_k"])) > count:
        raise ValueError(f"router has {count} rows, but the experts' ids and top_k need {needed}")
    require_weight("router_bias", weights["router_bias"], FP32, (count,), device)
    q_width, kv_width = (settings[name] * settings["head_dim"] for name in ("q_heads", "kv_heads"))
    matrices = {"qkv_gate": (2 * (q_width + kv_width), hidden), "o": (hidden, q_width)}
    for name, shape in (matrices | {"pooler": (width, hidden), "unpooler": (hidden, width)}).items():
        require_weight(name, weights[name], BF16, shape, device)
    for name in weights:
        if name.endswith(("_norm", "_residual_gate")):
            require_weight(name, weights[name], (BF16, FP32), (width if name == "pre_expert_norm" else hidden,), device)


class DecoderLayer(PreparedModule):
    """Attention, routing and experts with the norms and projections between them. It has no collectives.

    The weights have the names and the meaning that they have on the layer's board; a norm's gain is one more than
    its weight. Each token chooses the experts' `top_k` among the router's rows. With `unpooler_slices`, batches of
    up to eight tokens get only the first of that many slices of the unpooler's columns, as on the board.
    """

    KIND = "DecoderLayer"
    op = decoder_layer_op

    def __init__(
        self,
        *,
        attention: PagedAttention,
        experts: Nvfp4Experts,
        qkv_gate: torch.Tensor,
        o: torch.Tensor,
        attn_residual_gate: torch.Tensor,
        pre_ffn_norm: torch.Tensor,
        router: torch.Tensor,
        router_bias: torch.Tensor,
        pooler: torch.Tensor,
        pre_expert_norm: torch.Tensor,
        unpooler: torch.Tensor,
        post_ffn_norm: torch.Tensor,
        ffn_residual_gate: torch.Tensor,
        next_pre_attn_norm: torch.Tensor,
        unpooler_slices: int = 1,
    ) -> None:
        weights = {
            name: value
            for name, value in locals().items()
            if name not in ("self", "attention", "experts", "unpooler_slices")
        }
        for name, module, kind in (("attention", attention, PagedAttention), ("experts", experts, Nvfp4Experts)):
            if not isinstance(module, kind):
                raise TypeError(f"{name} must be a {kind.__name__}, not a {type(module).__name__}")
        settings, routed = dict(zip(ATTENTION_SETTINGS, attention._settings, strict=True)), experts._parts()
        _check_weights(weights, settings, routed, device := experts._weights()[0].device)
        if unpooler_slices not in (1, 8):
            raise ValueError(f"unpooler_slices must be 1 or 8, not {unpooler_slices!r}")
        layer = prepare_layer({name: value.detach().contiguous() for name, value in weights.items()}, routed["experts"])
        self._hold(
            layer=layer._replace(top_k=routed["top_k"], unpooler_slices=unpooler_slices),
            first_expert=torch.tensor([routed["first_expert"]], dtype=torch.int32, device=device),
            **settings,
        )

    def _hold(self, **parts: Any) -> None:
        super()._hold(**parts)
        self._top_k = parts["layer"].top_k

    def _put(self, saved: Saved) -> None:
        put_layer(saved, (parts := self._parts())["layer"])
        saved.tensors["first_expert"] = parts["first_expert"]
        saved.settings.update({name: parts[name] for name in ATTENTION_SETTINGS})

    @classmethod
    def _take(cls, saved: Saved) -> dict[str, Any]:
        settings = {name: saved.settings[name] for name in ATTENTION_SETTINGS}
        return {"layer": take_layer(saved), "first_expert": saved.tensors["first_expert"], **settings}

    def arguments(
        self,
        x: torch.Tensor,
        stream: torch.Tensor,
        cache: KVCache,
        *,
        page_table: torch.Tensor,
        lengths: torch.Tensor,
        slots: torch.Tensor,
    ) -> tuple[Any, ...]:
        """Of `op`, as `torch.library.opcheck` wants them."""
        return x, stream, *cache_arguments(cache, page_table, lengths, slots), self._weights(), self.layout, self._top_k

    def forward(
        self,
        x: torch.Tensor,
        stream: torch.Tensor,
        cache: KVCache,
        *,
        page_table: torch.Tensor,
        lengths: torch.Tensor,
        slots: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The normed BF16 `x` and FP32 `stream [requests, new tokens, hidden]` -> the next two, and the chosen experts.

        The other arguments are `PagedAttention`'s.
        """
        return _call_layer(*self.arguments(x, stream, cache, page_table=page_table, lengths=lengths, slots=slots))
