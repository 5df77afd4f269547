"""The experts' activation, for Triton and Gluon alike."""

import triton
import triton.language as tl

from muse_kernels.moe.problem import Activation

# GELU's approximation 0.5 * (1 + tanh(z)) is sigmoid(2 * z), where z is sqrt(2 / pi) * (x + 0.044715 * x^3).
GELU_SLOPE, GELU_CUBIC = tl.constexpr(1.5957691216057308), tl.constexpr(0.044715)
SQRT_HALF = tl.constexpr(0.7071067811865476)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, activation: Activation, SIGMOID: tl.constexpr) -> tl.tensor:
    if activation.limit > 0:
        gate = tl.where(gate > activation.limit, activation.limit, gate)  # unlike a minimum, this keeps a NaN
        up = tl.where(up > activation.limit, activation.limit, tl.where(up < -activation.limit, -activation.limit, up))
    if activation.up_offset != 0:
        up += activation.up_offset
    if activation.kind == "geglu":
        share = 0.5 + 0.5 * tl.erf(gate * SQRT_HALF)
    elif activation.kind == "geglu_tanh":
        share = SIGMOID(gate * (GELU_SLOPE + GELU_SLOPE * GELU_CUBIC * gate * gate))
    else:
        share = SIGMOID(gate if activation.alpha == 1 else gate * activation.alpha)
    return gate * share * up


@triton.jit
def squared_relu(up: tl.tensor) -> tl.tensor:
    return tl.where(up < 0, 0.0, up * up)
