"""The launches. A wide projection is left to cuBLAS."""

from typing import Any

import torch
from triton import cdiv

from muse_kernels.pipelines.gated_conv.kernels import gating_kernel, projecting_kernel
from muse_kernels.pipelines.heuristics import gating_tiling, projecting_tiling
from muse_kernels.pipelines.plan import Buffer, Launch, Plan, Strides, planned
from muse_kernels.pipelines.tiles import COPIED_ROWS, aligned_width, has_aligned_rows


@planned
def _plan(shape: torch.Size, taps: int, outputs: int, *strides: Strides) -> Plan:
    """Without a launch that projects, `gated` is a second output."""
    (batch, steps, width), (x, tap, bias, gate, projection, residual) = shape, strides
    is_aligned = has_aligned_rows(outputs, projection)
    gating = gating_tiling(width)
    tiling = projecting_tiling(batch, steps, width, outputs)
    copiers = cdiv(width, COPIED_ROWS.value) if tiling and not is_aligned else 0
    seeders = 0 if tiling else cdiv(outputs, gating.columns)
    sizes: dict[str, Any] = {"steps": steps, "WIDTH": width, "OUTPUTS": outputs}
    sizes |= {"residual_stride": residual[0], "RESIDUAL_STRIDES": residual[1:]}
    convolve = Launch(
        gating_kernel,
        (copiers + batch * cdiv(steps, gating.rows) * (cdiv(width, gating.columns) + seeders),),
        gating.warps,
        **sizes,
        aligned_projection="aligned_projection" if copiers else None,
        x_stride=x[0],
        gate_stride=gate[0],
        TAPS=taps,
        X_STRIDES=x[1:],
        TAP_STRIDES=tap,
        BIAS_STRIDE=bias[0],
        GATE_STRIDES=gate[1:],
        PROJECTION_STRIDES=projection,
        COPIERS=copiers,
        SEEDERS=seeders,
        STEPS=gating.rows,
        CHANNELS=gating.columns,
    )
    inputs = "x", "taps", "bias", "gate", "projection", "residual", "lengths"
    out, gated = {"out": Buffer((batch, steps, outputs))}, {"gated": Buffer((batch * steps, aligned_width(width)))}
    if not tiling:
        return Plan(inputs, out | gated, {}, [convolve])
    project = Launch(
        projecting_kernel,
        (batch * cdiv(steps, tiling.rows), cdiv(outputs, tiling.columns)),
        tiling.warps,
        tiling.stages,
        **sizes,
        projection="aligned_projection" if copiers else "projection",
        PROJECTION_STRIDE=aligned_width(outputs) if copiers else projection[0],
        STEPS=tiling.rows,
        COLUMNS=tiling.columns,
        DEPTH=tiling.depth,
    )
    aligned = {"aligned_projection": Buffer((width if copiers else 0, aligned_width(outputs)))}
    return Plan(inputs, out, gated | aligned, [convolve, project])


def run_gated_causal_conv(
    x: torch.Tensor,
    taps: torch.Tensor,
    bias: torch.Tensor,
    gate: torch.Tensor,
    projection: torch.Tensor,
    residual: torch.Tensor,
    lengths: torch.Tensor,
) -> torch.Tensor:
    """`lengths` is contiguous."""
    strided = x, taps, bias, gate, projection, residual
    plan = _plan(x.shape, taps.shape[1], projection.shape[1], *[tensor.stride() for tensor in strided])
    out, *gated = plan(*strided, lengths)
    if gated:
        out.flatten(0, 1).addmm_(gated[0][:, : len(projection)], projection)
    return out
