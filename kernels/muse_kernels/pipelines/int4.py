"""Signed INT4, two to a byte: the even channel in the low nibble."""

import triton
import triton.language as tl


@triton.jit
def _nibble_value(nibble: tl.tensor) -> tl.tensor:
    """Flipping the sign bit adds 8, and as the mantissa of 2^23 that needs no slow integer conversion."""
    return (nibble ^ 0x4B000008).to(tl.float32, bitcast=True) - 8388616.0


@triton.jit
def int4_values(packed: tl.tensor) -> tl.tensor:
    """uint8 `[..., n]` -> FP32 `[..., 2 n]`."""
    words = packed.to(tl.int32)
    return tl.interleave(_nibble_value(words & 15), _nibble_value(words >> 4))
