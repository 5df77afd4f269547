"""out = x @ W.T for any shape, in plain Triton.

With few tokens the weights dominate the time, so they are the MMA's wide operand and each program
streams an N tile of their rows once.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from muse_kernels.hopper.compile_time import padded
from muse_kernels.hopper.launch import grid_dependency_sync, launch_kernel


class LinearTiling(NamedTuple):
    rows: int  # An N tile may have any number of the weights' rows, so that the N tiles can match the SM count.
    tokens: int
    depth: int  # along K, in one step
    stages: int  # enough bytes in flight to cover DRAM latency
    warps: int = 4


@triton.jit
def _tile_product(
    weight_rows: tl.tensor,
    has_row: tl.tensor,
    token_rows: tl.tensor,
    has_token: tl.tensor,
    K: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Returns the FP32 product as `[rows, tokens]`."""
    STEPS: tl.constexpr = (K + DEPTH - 1) // DEPTH
    k = tl.arange(0, DEPTH)
    weight_k, token_k = k[None, :], k[:, None]
    total = tl.zeros([has_row.shape[0], has_token.shape[0]], tl.float32)
    for step in range(STEPS):
        weight_mask = has_row[:, None]
        token_mask = has_token[None, :]
        if STEPS * DEPTH != K:
            weight_mask &= weight_k + step * DEPTH < K
            token_mask &= token_k + step * DEPTH < K
        weights = tl.load(weight_rows[:, None] + weight_k + step * DEPTH, weight_mask, 0.0)
        total = tl.dot(weights, tl.load(token_rows[None, :] + token_k + step * DEPTH, token_mask, 0.0), total)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _linear_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    PADDED_ROWS: tl.constexpr = padded(ROWS)
    row = tl.program_id(1) * ROWS + tl.arange(0, PADDED_ROWS)
    has_row = (tl.arange(0, PADDED_ROWS) < ROWS) & (row < N * PARTS)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    grid_dependency_sync()
    weight_rows = weight + row.to(tl.int64) * K
    token_rows = x + token.to(tl.int64) * K
    total = _tile_product(weight_rows, has_row, token_rows, token < tokens, K, DEPTH)
    if PARTS > 1:
        total = tl.sum(total.reshape(PADDED_ROWS // PARTS, PARTS, TOKENS), 1)

    column = tl.program_id(1) * (ROWS // PARTS) + tl.arange(0, PADDED_ROWS // PARTS)
    has_column = (tl.arange(0, PADDED_ROWS // PARTS) < ROWS // PARTS) & (column < N)
    if bias is not None:
        total += tl.load(bias + column, has_column, 0.0).to(tl.float32)[:, None]
    out_row = token.to(tl.int64)
    tl.store(out + out_row[None, :] * N + column[:, None], total, has_column[:, None] & (token < tokens))


def general_linear(
    x: torch.Tensor, weight: torch.Tensor, tiling: LinearTiling, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`weight` is `[n, parts, k]`. Two parts are the BF16 halves of an FP32 weight, and give an FP32 output."""
    tokens = len(x)
    n, parts, k = weight.shape
    out = x.new_empty(tokens, n, dtype=x.dtype if parts == 1 else torch.float32)
    grid = triton.cdiv(tokens, tiling.tokens), triton.cdiv(n * parts, tiling.rows)
    launch_kernel(
        _linear_kernel,
        grid,
        *(x, weight, bias, out, tokens, n, k, parts),
        *(tiling.rows, tiling.tokens, tiling.depth),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return out
