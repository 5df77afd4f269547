"""The launch and its tiles."""

import torch
from triton import cdiv

from muse_kernels.hopper.launch import H200_SMS
from muse_kernels.pipelines.gated_conv.kernels import gated_conv_kernel
from muse_kernels.pipelines.launch import Launch, Strides, planned, tile_for


@planned
def _launch(shape: torch.Size, taps: int, outputs: int, *strides: Strides) -> Launch:
    (batch, steps, width), (x, tap, bias, gate, projection, residual) = shape, strides
    columns = tile_for(outputs, 16, 256)  # wide, because every tile of columns convolves again
    is_large = steps > 32 and batch * cdiv(steps, 64) * cdiv(outputs, columns) > H200_SMS
    tile = 64 if is_large else 16
    return Launch(
        gated_conv_kernel,
        (batch * cdiv(steps, tile), cdiv(outputs, columns)),
        warps=8 if is_large else 4,
        stages=2 if is_large else 3,
        steps=steps,
        x_stride=x[0],
        gate_stride=gate[0],
        residual_stride=residual[0],
        WIDTH=width,
        OUTPUTS=outputs,
        TAPS=taps,
        X_STRIDES=x[1:],
        TAP_STRIDES=tap,
        BIAS_STRIDE=bias[0],
        GATE_STRIDES=gate[1:],
        PROJECTION_STRIDES=projection,
        RESIDUAL_STRIDES=residual[1:],
        STEPS=tile,
        COLUMNS=columns,
        DEPTH=tile_for(width, 32, 64),
    )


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
    inputs, out = (x, taps, bias, gate, projection, residual), x.new_empty(residual.shape)
    _launch(x.shape, taps.shape[1], projection.shape[1], *[own.stride() for own in inputs])(*inputs, lengths, out)
    return out
