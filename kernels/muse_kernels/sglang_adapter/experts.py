"""Muse Spark's NVFP4 experts, which SGLang runs through Marlin on Hopper."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from muse_kernels.api.checks import BF16, E4M3, can_run_on
from muse_kernels.api.experts import Nvfp4Experts, Nvfp4Weight
from muse_kernels.moe.problem import POST_NORM_EPSILON
from muse_kernels.moe.stream.kernel import MOST_STREAM_TOKENS, StreamExperts

ATTRIBUTE = "_muse_kernels"


@dataclass
class _Replacement:
    """No module, so that SGLang does not find its buffers among the layer's."""

    experts: Nvfp4Experts
    gain: torch.Tensor | None = None  # the norm's weight that they have been given

    def use_gain(self, gain: torch.Tensor) -> None:
        if gain is not self.gain:
            self.experts._parts()["experts"].norm.gain[: len(gain)].copy_(gain)
            self.gain = gain


def _stored(layer: Any, name: str) -> Nvfp4Weight:
    codes, scales, global_scales = (getattr(layer, f"{name}_weight{part}").data for part in ("", "_scale", "_scale_2"))
    return Nvfp4Weight(codes, scales.view(E4M3), global_scales.float())


def prepare(original: Callable[..., None], layer: Any, *arguments: Any, **options: Any) -> None:
    """Packs the weights while they are still the checkpoint's. Marlin's copy stays, for the calls that go to it."""
    if hasattr(layer, "_forward_marlin") and layer.params_dtype == BF16 and can_run_on(layer.w2_weight.device):
        experts = Nvfp4Experts(
            gate_up=_stored(layer, "w13"),
            down=_stored(layer, "w2"),
            post_norm=layer.w2_weight.new_zeros(layer.hidden_size, dtype=BF16),  # the norm comes with each call
            first_expert=layer.local_expert_offset,
            top_k=layer.top_k,
        )
        setattr(
            layer, ATTRIBUTE, _Replacement(experts) if isinstance(experts._parts()["experts"], StreamExperts) else None
        )
    original(layer, *arguments, **options)


def _has_our_norm(layer: Any, post_expert_norm: Any) -> bool:
    if layer._post_expert_norm is not post_expert_norm:
        layer.set_post_expert_norm(post_expert_norm)
    is_ours = layer._post_expert_norm_weight_first and layer._post_expert_norm_eps == POST_NORM_EPSILON.value
    return is_ours and layer._post_expert_norm_weight is not None


def forward(
    original: Callable[..., torch.Tensor],
    layer: Any,
    hidden_states: torch.Tensor,
    topk_scores: torch.Tensor,
    topk_ids: torch.Tensor,
    post_expert_norm: Any,
    pre_expert_norm: Any = None,
) -> torch.Tensor:
    ours = None if torch.compiler.is_compiling() else getattr(layer, ATTRIBUTE, None)
    fits = hidden_states.dtype == BF16 and len(hidden_states) <= MOST_STREAM_TOKENS and topk_ids.shape[1] <= layer.top_k
    if not (ours and fits and _has_our_norm(layer, post_expert_norm)):
        return original(layer, hidden_states, topk_scores, topk_ids, post_expert_norm, pre_expert_norm)
    ours.use_gain(layer._post_expert_norm_weight)
    x = hidden_states if pre_expert_norm is None else pre_expert_norm(hidden_states)
    return ours.experts(x.contiguous(), topk_ids.contiguous(), topk_scores.float().contiguous())


HOOKS = {
    "layers.quantization.marlin_utils_fp4.prepare_moe_nvfp4_layer_for_marlin": prepare,
    "layers.muse_spark.muse_spark_fp4_moe.MuseSpark1xFp4Experts._forward_marlin": forward,
}
