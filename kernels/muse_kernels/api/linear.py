"""A linear layer."""

from typing import Any

import torch

from muse_kernels.api.checks import BF16, FP16, FP32, require_hopper, require_input, require_weight
from muse_kernels.api.prepared import PreparedModule, unpacked
from muse_kernels.api.saved import Saved, put_matrix, take_matrix
from muse_kernels.api.streams import launching_on
from muse_kernels.projections.linear import linear, prepare_linear


def _empty_output(x: torch.Tensor, weights: list[torch.Tensor], layout: str) -> torch.Tensor:
    n, parts, _ = weights[0].shape
    return x.new_empty(*x.shape[:-1], n, dtype=weights[0].dtype if parts == 1 else FP32)


@torch.library.custom_op("muse_kernels::linear", mutates_args=())
def linear_op(x: torch.Tensor, weights: list[torch.Tensor], layout: str) -> torch.Tensor:
    weight = unpacked(weights, layout)["weight"]
    (n, _, k), device = weight.rows.shape, weight.rows.device
    require_input("x", x, weight.rows.dtype, (*x.shape[:-1], k), device, is_read_in_vectors=weight.blocks is not None)
    require_hopper("x", device)
    if not x.numel():
        return _empty_output(x, weights, layout)
    with launching_on(device):
        return linear(x.view(-1, k), weight).view(*x.shape[:-1], n)


linear_op.register_fake(_empty_output)


class Linear(PreparedModule):
    """`x @ weight.T + bias`, in the dtype of `weight [n, k]`. `x [..., k]` has that dtype too, or BF16 beside FP32.

    A BF16 or FP16 weight is kept exactly, and is shared with the caller, who must not change it. FP32 keeps 16 bits.
    """

    KIND = "Linear"
    op = linear_op

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> None:
        require_weight("weight", weight, (BF16, FP16, FP32), ("n", "k"))
        if bias is not None:
            require_weight("bias", bias, weight.dtype, weight.shape[:1], weight.device)
            bias = bias.detach().clone()  # which aligns it
        self._hold(weight=prepare_linear(weight.detach().contiguous())._replace(bias=bias))

    def _put(self, saved: Saved) -> None:
        put_matrix(saved, "weight", self._parts()["weight"])

    @classmethod
    def _take(cls, saved: Saved) -> dict[str, Any]:
        return {"weight": take_matrix(saved, "weight")}

    def arguments(self, x: torch.Tensor) -> tuple[Any, ...]:
        """Of `op`, as `torch.library.opcheck` wants them."""
        return x, self._weights(), self.layout

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear_op(*self.arguments(x))
