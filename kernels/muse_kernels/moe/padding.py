"""Pads the experts' matrices to the widths that a kernel needs."""

import torch
import torch.nn.functional as F

from muse_kernels.moe.problem import SCALE_BLOCK, Nvfp4Matrices, Widths


def _nearest(size: int, before: int, real: int, device: torch.device) -> torch.Tensor:
    """Maps each of `size` places to the nearest of the `real` ones, which start at place `before`."""
    return (torch.arange(size, device=device) - before).clamp(0, real - 1)


def _padded_matrices(matrices: Nvfp4Matrices, halves: int, n: int, k: int, lead_n: int, lead_k: int) -> Nvfp4Matrices:
    """Pads each of the `halves` to `[n, k]`. New codes are zero, and new scales repeat the nearest, to pack as well."""
    codes, scales = (part.view(torch.uint8).unflatten(1, (halves, -1)) for part in matrices[:2])
    rows, blocks = scales.shape[2:]
    if (rows, blocks * SCALE_BLOCK.value) == (n, k):
        return matrices
    new_rows = lead_n, n - lead_n - rows
    codes = F.pad(codes, (lead_k // 2, (k - lead_k) // 2 - codes.shape[3], *new_rows))
    scales = scales[:, :, _nearest(n, lead_n, rows, codes.device)]
    scales = scales[..., _nearest(k // SCALE_BLOCK.value, lead_k // SCALE_BLOCK.value, blocks, codes.device)]
    if (row_terms := matrices.row_terms) is not None:
        row_terms = F.pad(row_terms.unflatten(1, (halves, -1)), (0, 0, *new_rows)).flatten(1, 2)
    scales = scales.flatten(1, 2).view(matrices.scales.dtype)
    return matrices._replace(codes=codes.flatten(1, 2), scales=scales, row_terms=row_terms)


def padded_experts(gate_up: Nvfp4Matrices, down: Nvfp4Matrices, widths: Widths) -> tuple[Nvfp4Matrices, Nvfp4Matrices]:
    halves = gate_up.codes.shape[1] // (2 * down.codes.shape[2])
    return (
        _padded_matrices(gate_up, halves, widths.inner, widths.inputs, lead_n=widths.lead, lead_k=0),
        _padded_matrices(down, 1, widths.outputs, widths.inner, lead_n=0, lead_k=widths.lead),
    )
