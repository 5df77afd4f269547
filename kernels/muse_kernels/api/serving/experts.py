"""A server's 4-bit experts."""

import math

import torch

from muse_kernels.api.eager import replayed
from muse_kernels.api.expert_weights import ExpertWeights, Nvfp4Weight, kernel_matrices
from muse_kernels.api.int4_weights import LEAST_GROUP, Int4Weight
from muse_kernels.api.prepared import flattened, unpacked
from muse_kernels.api.streams import launching_on
from muse_kernels.hopper.launch import INTERPRETED
from muse_kernels.moe.experts import prepare_experts, routed_experts
from muse_kernels.moe.formats.fp4 import scale_bytes_for
from muse_kernels.moe.formats.int4 import MOST_INT4_SCALE, scales_can_be_raised
from muse_kernels.moe.local_ids import local_ids
from muse_kernels.moe.problem import POST_NORM_EPSILON, SCALE_BLOCK, Routes
from muse_kernels.moe.stream.weights import is_stream_shape, stream_widths

UNSERVED_SCALES = "a block scale is negative or NaN"  # why `serves_scales` says no


def shape_obstacle(experts: int, hidden: int, inner: int, top_k: int, most_padding: float = math.inf) -> str | None:
    """Why one GPU's experts have no tuned kernel, or None. Padding may grow them by the factor `most_padding`."""
    padded = stream_widths(hidden, inner)
    is_tight = padded.inputs * (padded.inner - padded.lead) <= most_padding * hidden * inner
    if INTERPRETED or (is_tight and is_stream_shape(experts, hidden, inner, top_k)):
        return None
    return f"{experts} experts of {hidden} x {inner}, top {top_k}, are no tuned shape"


def int4_obstacle(bits: int, group: int | None, is_reordered: bool) -> str | None:
    """Returns why integer weights with these settings have no kernel, or None. A group of None or -1 is a whole row."""
    if bits != 4:
        return f"their weights have {bits} bits"
    if is_reordered:
        return "they have activation ordering"
    if group and group > 0 and group % LEAST_GROUP:
        return f"their groups of {group} are no multiple of {LEAST_GROUP}"
    return None


def serves_nvfp4_group(size: int) -> bool:
    """Whether that many NVFP4 weights may share a block scale."""
    return size == SCALE_BLOCK.value


def serves_post_norm(epsilon: float) -> bool:
    """Whether the kernels' norm of each expert's output has this epsilon."""
    return epsilon == POST_NORM_EPSILON.value


def serves_scales(weights: ExpertWeights) -> bool:
    """Whether the tuned kernels take these block scales. MXFP4's have no sign, and packing them refuses a NaN."""
    scales = [matrix.scales for matrix in (weights.gate_up, weights.down) if isinstance(matrix, Nvfp4Weight)]
    return not scales or scale_bytes_for(*scales) is not None


def scales_obstacle(weights: ExpertWeights) -> str | None:
    """Returns why the tuned kernels do not take these scales, of any format, or None."""
    if not isinstance(weights.down, Int4Weight):
        return None if serves_scales(weights) else UNSERVED_SCALES
    if scales_can_be_raised(weights.gate_up.scales, weights.down.scales):
        return None
    return f"a scale is NaN, or {MOST_INT4_SCALE} or more"


@replayed
def _served_experts(
    x: torch.Tensor,
    ids: torch.Tensor,
    shares: torch.Tensor,
    first_expert: int,
    weights: list[torch.Tensor],
    layout: str,
) -> torch.Tensor:
    """The weights are arguments, so that all the layers share the replay of a prefill whose length is new."""
    with launching_on(x.device):
        return routed_experts(x, Routes(local_ids(ids, first_expert), shares), unpacked(weights, layout)["experts"])


class ServedExperts:
    """One GPU's experts, repacked as the modules do it. Raises a `ValueError` for an MXFP4 scale that is NaN.

    With `post_norm_gain [hidden]`, each expert's output is multiplied by it and RMS-normalised before the sum.
    """

    def __init__(self, weights: ExpertWeights, *, top_k: int, post_norm_gain: torch.Tensor | None = None) -> None:
        post_norm = None if post_norm_gain is None else post_norm_gain.float() - 1
        self.count = len(weights.down.codes)
        self.flattened = flattened(
            experts=prepare_experts(*kernel_matrices(weights), post_norm, top_k, weights.kernel_activation())
        )
        self.prepared = unpacked(*self.flattened)["experts"]

    def __call__(
        self, x: torch.Tensor, expert_ids: torch.Tensor, route_weights: torch.Tensor, first_expert: int = 0
    ) -> torch.Tensor:
        """Returns the weighted sum over those routes `[tokens, top k]` that are local.

        `x [tokens, hidden]` is BF16, or for INT4 in the scales' dtype. This GPU's ids start at `first_expert`.
        """
        routes = expert_ids.contiguous(), route_weights.float().contiguous()
        return _served_experts(x.contiguous(), *routes, first_expert, *self.flattened)
