"""Tiles of strided matrices."""

import triton
import triton.language as tl


@triton.jit
def tile_range(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, SIZE) + index * SIZE


@triton.jit
def load_tile(
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    has_row: tl.tensor,
    has_column: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
) -> tl.tensor:
    """Zero outside the matrix."""
    places = row.to(tl.int64)[:, None] * row_stride + column.to(tl.int64)[None, :] * column_stride
    return tl.load(matrix + places, has_row[:, None] & has_column[None, :], 0.0)


@triton.jit
def store_tile(
    matrix: tl.tensor, row: tl.tensor, column: tl.tensor, has_row: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Into a contiguous matrix, rounded to its type."""
    places = row.to(tl.int64)[:, None] * WIDTH + column[None, :]
    tl.store(matrix + places, values.to(matrix.dtype.element_ty), has_row[:, None] & (column < WIDTH)[None, :])


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


@triton.jit
def as_bf16(x: tl.tensor) -> tl.tensor:
    """FP32, with BF16's precision."""
    return x.to(tl.bfloat16).to(tl.float32)
