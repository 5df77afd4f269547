"""Pads the experts' matrices to the widths that a kernel needs. Every new weight is zero."""

import torch
import torch.nn.functional as F

from muse_kernels.moe.problem import SCALE_BLOCK, Int4Matrices, Matrices, Widths, group_of


def _nearest(size: int, before: int, real: int, device: torch.device) -> torch.Tensor:
    """Maps each of `size` places to the nearest of the `real` ones, which start at place `before`."""
    return (torch.arange(size, device=device) - before).clamp(0, real - 1)


def _padded_matrices(matrices: Matrices, group: int, halves: int, n: int, k: int, lead_n: int, lead_k: int) -> Matrices:
    """Pads each of the `halves` to `[n, k]`, with a scale for every `group` codes."""
    rows, real_k = matrices.codes.shape[1] // halves, 2 * matrices.codes.shape[2]
    if (rows, real_k, group_of(matrices)) == (n, k, group):
        return matrices

    def with_zeros(part: torch.Tensor, left: int, right: int) -> torch.Tensor:
        return F.pad(part.unflatten(1, (halves, -1)), (left, right, lead_n, n - lead_n - rows)).flatten(1, 2)

    def along_k(part: torch.Tensor, channels: int) -> torch.Tensor:
        return with_zeros(part, lead_k // channels, (k - lead_k - real_k) // channels)

    def regrouped(part: torch.Tensor) -> torch.Tensor:
        return along_k(part.repeat_interleave(group_of(matrices) // group, dim=2), group)

    codes = along_k(matrices.codes, 2)
    row_terms = None if matrices.row_terms is None else with_zeros(matrices.row_terms, 0, 0)
    if isinstance(matrices, Int4Matrices):
        zero_points = None if matrices.zero_points is None else regrouped(matrices.zero_points)
        return Int4Matrices(codes, regrouped(matrices.scales), matrices.global_scales, row_terms, zero_points)
    # NVFP4's new codes are zero, so its new scales can repeat the nearest, and pack as well as those do.
    scales = matrices.scales.view(torch.uint8).unflatten(1, (halves, -1))[:, :, _nearest(n, lead_n, rows, codes.device)]
    scales = scales[..., _nearest(k // group, lead_k // group, real_k // group, codes.device)]
    return matrices._replace(codes=codes, scales=scales.flatten(1, 2).view(matrices.scales.dtype), row_terms=row_terms)


def padded_experts(
    gate_up: Matrices, down: Matrices, widths: Widths, group: int = SCALE_BLOCK.value
) -> tuple[Matrices, Matrices]:
    halves = gate_up.codes.shape[1] // (2 * down.codes.shape[2])
    return (
        _padded_matrices(gate_up, group, halves, widths.inner, widths.inputs, lead_n=widths.lead, lead_k=0),
        _padded_matrices(down, group, 1, widths.outputs, widths.inner, lead_n=0, lead_k=widths.lead),
    )
