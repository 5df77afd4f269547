"""A linear layer."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F

from muse_kernels.api.checks import BF16, FP16, FP32, aligned, require_hopper, require_tensor, require_weight
from muse_kernels.api.eager import replayed_operator
from muse_kernels.api.prepared import PreparedModule, unpacked
from muse_kernels.api.saved import Saved, put_matrix, take_matrix
from muse_kernels.api.streams import launching_on
from muse_kernels.projections.blocks import BLOCK_K, rows_of
from muse_kernels.projections.heuristics import prefers_rows_alone
from muse_kernels.projections.linear import (
    LinearWeight,
    linear,
    linear_of_blocks,
    most_tokens_from_rows,
    prepare_linear,
)


def _empty_output(x: torch.Tensor, weights: list[torch.Tensor], layout: str) -> torch.Tensor:
    n, parts, _ = weights[0].shape
    return x.new_empty(*x.shape[:-1], n, dtype=weights[0].dtype if parts == 1 else FP32)


def with_shape(weight: LinearWeight) -> LinearWeight:
    """A module that has given up its rows holds them as `[n, parts, 0]`, which is safe to copy and to move."""
    if weight.blocks is None or weight.rows.numel():
        return weight
    shape = *weight.rows.shape[:2], weight.blocks.words.shape[1] * BLOCK_K.value
    return weight._replace(rows=weight.rows.new_empty(()).expand(shape))


def _with_one_copy(weight: LinearWeight) -> LinearWeight:
    """The copy is the module's own, so the caller may change or free the original."""
    n, parts, k = weight.rows.shape
    if prefers_rows_alone(n, k, parts):
        return weight._replace(rows=weight.rows.clone(), blocks=None)
    return weight._replace(rows=weight.rows.new_empty(n, parts, 0))


def _linear(x: torch.Tensor, weights: list[torch.Tensor], layout: str) -> torch.Tensor:
    weight = with_shape(unpacked(weights, layout)["weight"])
    (n, _, k), device = weight.rows.shape, weight.rows.device
    require_tensor("x", x, weight.rows.dtype, (*x.shape[:-1], k), device)
    require_hopper("x", device)
    if not x.numel():
        return _empty_output(x, weights, layout)
    x = aligned(x)
    with launching_on(device):
        return (linear if weights[0].numel() else linear_of_blocks)(x.view(-1, k), weight).view(*x.shape[:-1], n)


linear_op, _call_linear = replayed_operator("linear", _linear, mutates_args=())


linear_op.register_fake(_empty_output)


def _is_plain_inference(x: Any) -> bool:
    """Whether `F.linear` would do just what the operator does, whose checks cost more than a small product."""
    is_eager = not torch.compiler.is_compiling() and type(x) is torch.Tensor and x.is_cuda
    return is_eager and not (x.requires_grad or torch.is_autocast_enabled())


class Linear(PreparedModule):
    """`x @ weight.T + bias`, in the dtype of `weight [n, k]`. `x [..., k]` has that dtype too, or BF16 beside FP32.

    A BF16 or FP16 weight is kept exactly, and FP32 keeps 16 bits. A matrix of 2^21 weights or more is copied if its
    shape is tuned, and packed if it is large. With `keep_rows`, for quicker large batches, and for any other matrix,
    the module holds the caller's tensor, which must not change.

    `bias [n]` has the weight's dtype, and `x` may have any strides. `in_features` is `k`, and `out_features` is `n`.
    """

    KIND = "Linear"
    op = linear_op

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None = None, *, keep_rows: bool = False) -> None:
        require_weight("weight", weight, (BF16, FP16, FP32), ("n", "k"))
        if bias is not None:
            require_weight("bias", bias, weight.dtype, weight.shape[:1], weight.device)
            bias = bias.detach().clone()  # which aligns it
        self._hold(weight=prepare_linear(weight.detach().contiguous())._replace(bias=bias), keep_rows=keep_rows)

    def _hold(self, **parts: Any) -> None:
        weight = parts["weight"]
        n, halves, k = weight.rows.shape
        if weight.blocks and not parts.get("keep_rows"):
            weight = _with_one_copy(weight)
        super()._hold(weight=weight)
        self.in_features, self.out_features = k, n
        self._is_plain = weight.blocks is None and halves == 1
        self._most_own_values = k * most_tokens_from_rows(weight.rows)  # of an `x` that is not left to cuBLAS

    def _put(self, saved: Saved) -> None:
        weight = self._parts()["weight"]
        if not weight.rows.numel():
            weight = weight._replace(
                rows=rows_of(weight.blocks).unflatten(0, (-1, weight.rows.shape[1]))[: len(weight.rows)]
            )
        elif weight.blocks:
            saved.settings["keep_rows"] = True
        put_matrix(saved, "weight", weight)

    @classmethod
    def _take(cls, saved: Saved) -> dict[str, Any]:
        return {"weight": take_matrix(saved, "weight"), "keep_rows": saved.settings.get("keep_rows")}

    def arguments(self, x: torch.Tensor) -> tuple[Any, ...]:
        """Of `op`, as `torch.library.opcheck` wants them."""
        return x, self._weights(), self.layout

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self._is_plain and _is_plain_inference(x) and x.numel() > self._most_own_values:
            rows, *bias = self._buffers.values()
            with contextlib.suppress(RuntimeError):  # for a wrong `x`, which the operator's checks describe better
                return F.linear(x, rows.squeeze(1), *bias)  # type: ignore[union-attr]
        return _call_linear(*self.arguments(x))
