"""Triton's interpreter, as shipped, computes with BF16 values as if they were the integers that store them.

It also truncates where a GPU rounds. The judge mends both in its own processes; `TRITON_INTERPRET=1` does not.
"""

import functools

import torch
import triton
import triton.language as tl

PROBE_SIDE = 16


@triton.jit
def _product_kernel(matrix: tl.tensor, out: tl.tensor, SIDE: tl.constexpr) -> None:
    places = SIDE * tl.arange(0, SIDE)[:, None] + tl.arange(0, SIDE)[None, :]
    values = tl.load(matrix + places)
    tl.store(out + places, tl.dot(values, values).to(tl.bfloat16) + values)


@functools.cache
def is_interpreter_sound() -> bool:
    """Checks that the interpreter multiplies, rounds and adds BF16 as a GPU does. Call it only while that is on."""
    integers = torch.arange(PROBE_SIDE**2, device="cpu").view(PROBE_SIDE, -1) % 23  # whose sums are exact in FP32
    matrix = integers.bfloat16()
    out = torch.empty_like(matrix)
    _product_kernel[(1,)](matrix, out, PROBE_SIDE)
    return torch.equal(out, (integers @ integers).bfloat16() + matrix)
