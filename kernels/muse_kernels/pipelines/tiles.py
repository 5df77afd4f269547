"""Tiles of strided matrices."""

import math

import torch
import triton
import triton.language as tl

from muse_kernels.hopper.compile_time import padded
from muse_kernels.hopper.launch import INTERPRETED, grid_dependency_sync

COPIED_ROWS = tl.constexpr(16)  # by one program
LEAST_ALIGNED_ROWS = 256


@triton.constexpr_function
def aligned_width(width: int) -> int:
    """Of BF16 rows: whole vectors of 16 bytes."""
    return (width + 7) // 8 * 8


def has_aligned_rows(width: int, strides: tuple[int, ...]) -> bool:
    return strides[1] == 1 and width % 8 == 0 and strides[0] % 8 == 0


def start_aligned(*tensors: torch.Tensor) -> bool:
    return math.gcd(16, *map(torch.Tensor.data_ptr, tensors)) == 16


def is_worth_aligning(rows: int, width: int, strides: tuple[int, ...]) -> bool:
    """Only aligned rows can be loaded ahead, by asynchronous copies. For few, copying them takes longer."""
    return rows >= LEAST_ALIGNED_ROWS and not has_aligned_rows(width, strides)


@triton.jit
def tile_range(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, SIZE) + index * SIZE


@triton.jit
def tile_in_bands(
    index: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor, BAND: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of rows and one of columns. Those that run together share `BAND` tiles of rows, which L2 keeps."""
    first, in_band = index // (BAND * column_tiles) * BAND, index % (BAND * column_tiles)
    height = tl.minimum(row_tiles - first, BAND)
    return first + in_band % height, in_band // height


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
def copy_rows(
    source: tl.tensor, target: tl.tensor, band: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, STRIDES: tl.constexpr
) -> None:
    """Into rows of `aligned_width`, which end in zeros."""
    DEPTH: tl.constexpr = min(padded(aligned_width(WIDTH)), 1024)
    row = tile_range(band, COPIED_ROWS)
    for step in range((WIDTH + DEPTH - 1) // DEPTH):
        k = tile_range(step, DEPTH)
        values = load_tile(source, row, k, row < rows, k < WIDTH, STRIDES[0], STRIDES[1])
        store_tile(target, row, k, row < rows, values, aligned_width(WIDTH))


@triton.jit
def copying_kernel(
    source: tl.tensor, aligned: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, STRIDES: tl.constexpr
) -> None:
    grid_dependency_sync()
    copy_rows(source, aligned, tl.program_id(0), rows, WIDTH, STRIDES)


@triton.jit
def settled(total: tl.tensor) -> tl.tensor:
    """Makes Triton wait for a product whose first operand is in registers, which ptxas might otherwise overwrite."""
    if not INTERPRETED:
        total = tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, True, 1)
    return total


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


@triton.jit
def as_bf16(x: tl.tensor) -> tl.tensor:
    """FP32, with BF16's precision."""
    return x.to(tl.bfloat16).to(tl.float32)
