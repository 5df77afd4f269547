"""Routed experts with 4-bit weights and 16-bit activations."""

import os
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from muse_kernels.api.checkpoints.layouts import has_integer_experts, read_experts
from muse_kernels.api.checks import BF16, FP16, FP32, require_count, require_hopper, require_input, require_weight
from muse_kernels.api.eager import replayed_operator
from muse_kernels.api.expert_weights import (
    ExpertWeights,
    Weight,
    check_weights,
    checked_swiglu,
    inner_slice,
    kernel_matrices,
    require_kind,
    require_sound_values,
    with_dtype,
)
from muse_kernels.api.int4_weights import Int4Weight
from muse_kernels.api.prepared import PreparedModule, unpacked
from muse_kernels.api.saved import Saved, put_experts, take_experts
from muse_kernels.api.streams import launching_on
from muse_kernels.moe.experts import prepare_experts, routed_experts
from muse_kernels.moe.local_ids import local_ids
from muse_kernels.moe.problem import PLAIN_SWIGLU, ActivationKind, Routes, Swiglu

EXPERT_SETTINGS = "count", "hidden", "first_expert", "top_k"


def _experts(
    x: torch.Tensor, expert_ids: torch.Tensor, route_weights: torch.Tensor, weights: list[torch.Tensor], layout: str
) -> torch.Tensor:
    parts, device = unpacked(weights, layout), weights[0].device
    if (dtype := parts["experts"].dtype) == FP16 and getattr(x, "dtype", None) == BF16:  # as AWQ's users will find
        raise TypeError(f"x must be {FP16}, not {BF16}, unless the experts are loaded with dtype={BF16}")
    require_input("x", x, dtype, ("tokens", parts["hidden"]), device, is_read_in_vectors=True)
    require_input("expert_ids", expert_ids, (torch.int32, torch.int64), (len(x), "top k"), device)
    require_input("route_weights", route_weights, FP32, expert_ids.shape, device)
    require_hopper("x", device)
    if expert_ids.shape[1] > parts["top_k"]:
        raise ValueError(f"expert_ids has {expert_ids.shape[1]} columns, but the experts' top_k is {parts['top_k']}")
    if not expert_ids.numel():
        return torch.zeros_like(x)
    with launching_on(device):
        return routed_experts(x, Routes(local_ids(expert_ids, parts["first_expert"]), route_weights), parts["experts"])


nvfp4_experts_op, _call_nvfp4 = replayed_operator("nvfp4_experts", _experts, mutates_args=())
int4_experts_op, _call_int4 = replayed_operator("int4_experts", _experts, mutates_args=())


def _empty_output(x: torch.Tensor, *_: Any) -> torch.Tensor:
    return torch.empty_like(x)


nvfp4_experts_op.register_fake(_empty_output)
int4_experts_op.register_fake(_empty_output)


def _require_span(name: str, span: range | None, of: str) -> None:
    if span is not None and (not isinstance(span, range) or span.step != 1 or not span or span.start < 0):
        raise ValueError(f"{name} must be a range of consecutive {of}, not {span!r}")


class RoutedExperts(PreparedModule):
    """What the experts of every format have in common."""

    IS_INT4: ClassVar[bool]

    def __init__(
        self,
        *,
        gate_up: Weight,
        down: Weight,
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        activation: ActivationKind = "swiglu",
        swiglu: Swiglu = PLAIN_SWIGLU,
        post_norm: torch.Tensor | None = None,
        first_expert: int = 0,
        top_k: int = 8,
    ) -> None:
        """`gate_up` and its bias have the gate's rows and then the up projection's.

        `activation` is "swiglu", whose numbers are in `swiglu`, "geglu", "geglu_tanh", or "relu2", for which `gate_up`
        has only the up projection's rows. With `post_norm [hidden]`, each expert's output is multiplied by
        `1 + post_norm` and RMS-normalised before the weighted sum. This GPU's ids start at `first_expert`, and `top_k`
        is the most routes of a token.
        """
        weights = ExpertWeights(gate_up, down, gate_up_bias, down_bias, checked_swiglu(swiglu), activation)
        require_kind(weights, self.IS_INT4)
        check_weights(weights)
        require_sound_values(weights)
        require_count("first_expert", first_expert, 0)
        require_count("top_k", top_k)
        count, hidden, _ = down.codes.shape
        if post_norm is not None:
            require_weight("post_norm", post_norm, (BF16, FP16, FP32), (hidden,), down.codes.device)
        experts = prepare_experts(*kernel_matrices(weights), post_norm, top_k, weights.kernel_activation())
        self._hold(experts=experts, count=count, hidden=hidden, first_expert=first_expert, top_k=top_k)

    @classmethod
    def from_checkpoint(
        cls,
        path: str | os.PathLike[str],
        prefix: str,
        *,
        experts: range | None = None,
        inner: range | None = None,
        activation: ActivationKind | None = None,
        swiglu: Swiglu | None = None,
        post_norm: torch.Tensor | None = None,
        top_k: int = 8,
        dtype: torch.dtype | None = None,
        device: torch.device | str = "cuda",
    ) -> Self:
        """From a safetensors file or a folder of them. `prefix` is like "model.layers.3.mlp.experts".

        `experts` has the ids to load, and `inner` the channels of their inner width; both are all by default. `inner`
        is one rank's slice under tensor parallelism, and starts and stops at multiples of 16, or 32 for MXFP4 and
        INT4. The caller sums the ranks' outputs, and the slice that starts at 0 adds the down projection's bias.

        `activation` and `swiglu` take the place of what the checkpoint's `config.json` names, and `post_norm [hidden]`
        that of its `post_expert_norm.weight`. `top_k` is the most routes of a token.

        `dtype` is that of the activations. FP4 experts take only BF16. INT4 experts take the dtype of their scales,
        which are rounded to `dtype` if you give one.
        """
        _require_span("experts", experts, "ids")
        _require_span("inner", inner, "channels")
        require_count("top_k", top_k)
        weights, post_norm = read_experts(Path(path), prefix, experts, activation, swiglu, post_norm)
        if (is_int4 := isinstance(weights.down, Int4Weight)) != cls.IS_INT4:
            found, reader = ("INT4", Int4Experts) if is_int4 else ("FP4", Nvfp4Experts)
            raise ValueError(f"{path}: has {found} experts; use {reader.KIND}.from_checkpoint or load_experts")
        weights = with_dtype(weights, dtype)
        if inner is not None and inner != range(2 * weights.down.codes.shape[2]):
            if post_norm is not None:
                raise ValueError("inner must be the whole width, since a post-norm needs each expert's whole output")
            weights = inner_slice(weights, inner)
        weights = weights.to(torch.device(device))
        post_norm = post_norm.to(device) if isinstance(post_norm, torch.Tensor) else post_norm
        try:
            return cls(**weights._asdict(), post_norm=post_norm, first_expert=experts[0] if experts else 0, top_k=top_k)
        except ValueError as error:  # A caller who loads every layer needs to know which one is at fault.
            raise ValueError(f"{path}, {prefix}: {error}") from None

    @property
    def count(self) -> int:
        """The number of experts that it holds."""
        return self._parts()["count"]

    def _put(self, saved: Saved) -> None:
        put_experts(saved, (parts := self._parts())["experts"])
        saved.settings.update({name: parts[name] for name in EXPERT_SETTINGS})

    @classmethod
    def _take(cls, saved: Saved) -> dict[str, Any]:
        return {"experts": take_experts(saved)} | {name: saved.settings[name] for name in EXPERT_SETTINGS}

    def arguments(self, x: torch.Tensor, expert_ids: torch.Tensor, route_weights: torch.Tensor) -> tuple[Any, ...]:
        """Of `op`, as `torch.library.opcheck` wants them."""
        return x, expert_ids, route_weights, self._weights(), self.layout


class Nvfp4Experts(RoutedExperts):
    """One GPU's experts, each of whose matrices is an `Nvfp4Weight` or an `Mxfp4Weight`.

    They are repacked without loss, except that an MXFP4 block whose scale is under 2^-17 of its row's largest is
    rounded.
    """

    KIND = "Nvfp4Experts"
    IS_INT4 = False
    op = nvfp4_experts_op

    def forward(self, x: torch.Tensor, expert_ids: torch.Tensor, route_weights: torch.Tensor) -> torch.Tensor:
        """BF16 `x [tokens, hidden]` -> the weighted sum over those routes `[tokens, top k]` that are local."""
        return _call_nvfp4(x, expert_ids, route_weights, self._weights(), self.layout)


class Int4Experts(RoutedExperts):
    """One GPU's experts, each of whose matrices is an `Int4Weight`. They are repacked without loss."""

    KIND = "Int4Experts"
    IS_INT4 = True
    op = int4_experts_op

    def forward(self, x: torch.Tensor, expert_ids: torch.Tensor, route_weights: torch.Tensor) -> torch.Tensor:
        """`x [tokens, hidden]` -> the weighted sum over those routes `[tokens, top k]` that are local.

        `x` and the result have the dtype of the weights' scales, which is BF16 or FP16.
        """
        return _call_int4(x, expert_ids, route_weights, self._weights(), self.layout)


def load_experts(
    path: str | os.PathLike[str], prefix: str, *, experts: range | None = None, **options: Any
) -> Nvfp4Experts | Int4Experts:
    """Loads one layer's experts as the class that suits the checkpoint. It takes `from_checkpoint`'s arguments."""
    _require_span("experts", experts, "ids")
    kind = Int4Experts if has_integer_experts(Path(path), prefix, experts) else Nvfp4Experts
    return kind.from_checkpoint(path, prefix, experts=experts, **options)
