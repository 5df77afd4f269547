"""The two launches and their tiles."""

from typing import Any

import torch
from triton import cdiv

from muse_kernels.hopper.launch import H200_SMS
from muse_kernels.pipelines.gated_conv.kernels import gating_kernel, projecting_kernel
from muse_kernels.pipelines.plan import Buffer, Launch, Plan, Strides, planned, tile_for
from muse_kernels.pipelines.tiles import COPIED_ROWS, aligned_width, has_aligned_rows


@planned
def _plan(shape: torch.Size, taps: int, outputs: int, *strides: Strides) -> Plan:
    (batch, steps, width), (x, tap, bias, gate, projection, residual) = shape, strides
    copiers = 0 if has_aligned_rows(outputs, projection) else cdiv(width, COPIED_ROWS.value)
    gated_steps, channels = 16, tile_for(width, 32, 128)
    is_large = batch * cdiv(steps, 64) * cdiv(outputs, 64) > 2 * H200_SMS
    tile, columns = tile_for(steps, 16, 64), tile_for(outputs, 16, 128 if is_large else 64)
    sizes: dict[str, Any] = {"steps": steps, "WIDTH": width, "OUTPUTS": outputs}
    convolve = Launch(
        gating_kernel,
        (copiers + batch * cdiv(steps, gated_steps) * cdiv(width, channels),),
        warps=4,
        **sizes,
        x_stride=x[0],
        gate_stride=gate[0],
        TAPS=taps,
        X_STRIDES=x[1:],
        TAP_STRIDES=tap,
        BIAS_STRIDE=bias[0],
        GATE_STRIDES=gate[1:],
        PROJECTION_STRIDES=projection,
        COPIERS=copiers,
        STEPS=gated_steps,
        CHANNELS=channels,
    )
    project = Launch(
        projecting_kernel,
        (batch * cdiv(steps, tile), cdiv(outputs, columns)),
        warps=4,
        stages=4,
        **sizes,
        projection="aligned_projection" if copiers else "projection",
        residual_stride=residual[0],
        PROJECTION_STRIDE=aligned_width(outputs) if copiers else projection[0],
        RESIDUAL_STRIDES=residual[1:],
        STEPS=tile,
        COLUMNS=columns,
        DEPTH=tile_for(width, 32, 64),
    )
    scratch = {
        "gated": Buffer((batch * steps, aligned_width(width))),
        "aligned_projection": Buffer((width if copiers else 0, aligned_width(outputs))),
    }
    inputs = "x", "taps", "bias", "gate", "projection", "residual", "lengths"
    return Plan(inputs, {"out": Buffer((batch, steps, outputs))}, scratch, [convolve, project])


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
    return _plan(x.shape, taps.shape[1], projection.shape[1], *[own.stride() for own in strided])(*strided, lengths)[0]
