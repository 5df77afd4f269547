"""out = x @ W.T for any shape, in plain Triton.

With few tokens the weights dominate the time, so they are the MMA's wide operand and each program
streams a band of their rows once. Where there are too few bands to fill the GPU, K is split as
well, and a second launch adds the splits' sums in a fixed order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from muse_kernels.hopper.compile_time import padded
from muse_kernels.hopper.launch import wait_for_inputs

SUMMED_AT_ONCE = 4096


class LinearTiling(NamedTuple):
    rows: int  # of the weights, in a band; any number, so that the bands can match the SM count
    tokens: int
    depth: int  # along K, in one step
    stages: int  # enough bytes in flight to cover DRAM latency
    warps: int = 4
    splits: int = 1


@triton.jit
def _band_product(
    weight_rows: tl.tensor,
    has_row: tl.tensor,
    token_rows: tl.tensor,
    has_token: tl.tensor,
    K: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """This split's share of `[rows, tokens]`."""
    STEPS: tl.constexpr = (K + SPLITS * DEPTH - 1) // (SPLITS * DEPTH)
    k = tl.program_id(2) * STEPS * DEPTH + tl.arange(0, DEPTH)
    weight_k, token_k = k[None, :], k[:, None]
    total = tl.zeros([has_row.shape[0], has_token.shape[0]], tl.float32)
    for step in range(STEPS):
        weight_mask, token_mask = has_row[:, None], has_token[None, :]
        if STEPS * DEPTH * SPLITS != K:
            weight_mask &= weight_k + step * DEPTH < K
            token_mask &= token_k + step * DEPTH < K
        weights = tl.load(weight_rows[:, None] + weight_k + step * DEPTH, weight_mask, 0.0)
        total = tl.dot(weights, tl.load(token_rows[None, :] + token_k + step * DEPTH, token_mask, 0.0), total)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _linear_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    BAND: tl.constexpr = padded(ROWS)
    row = tl.program_id(1) * ROWS + tl.arange(0, BAND)
    has_row = (tl.arange(0, BAND) < ROWS) & (row < N * PARTS)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    wait_for_inputs()
    weight_rows, token_rows = weight + row.to(tl.int64) * K, x + token.to(tl.int64) * K
    total = _band_product(weight_rows, has_row, token_rows, token < tokens, K, DEPTH, SPLITS)
    if PARTS > 1:
        total = tl.sum(total.reshape(BAND // PARTS, PARTS, TOKENS), 1)

    column = tl.program_id(1) * (ROWS // PARTS) + tl.arange(0, BAND // PARTS)
    has_column = (tl.arange(0, BAND // PARTS) < ROWS // PARTS) & (column < N)
    out_row = tl.program_id(2).to(tl.int64) * tokens + token
    tl.store(out + out_row[None, :] * N + column[:, None], total, has_column[:, None] & (token < tokens))


@triton.jit
def _add_splits_kernel(
    sums: tl.tensor, out: tl.tensor, size: tl.tensor, SPLITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at, split = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, padded(SPLITS))[:, None]
    wait_for_inputs()
    tl.store(out + at, tl.sum(tl.load(sums + split * size + at, (split < SPLITS) & (at < size), 0.0), 0), at < size)


def general_linear(x: torch.Tensor, weight: torch.Tensor, tiling: LinearTiling) -> torch.Tensor:
    """`weight` is BF16 `[n, parts, k]`. Two parts are the halves of an FP32 weight, and give an FP32 output."""
    tokens, (n, parts, k) = len(x), weight.shape
    out = x.new_empty(tokens, n, dtype=torch.bfloat16 if parts == 1 else torch.float32)
    grid = triton.cdiv(tokens, tiling.tokens), triton.cdiv(n * parts, tiling.rows), tiling.splits
    sums = x.new_empty(tiling.splits, tokens, n, dtype=torch.float32) if tiling.splits > 1 else out
    _linear_kernel[grid](
        *(x, weight, sums, tokens, n, k, parts),
        *(tiling.rows, tiling.tokens, tiling.depth, tiling.splits),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        launch_pdl=True,
    )
    if tiling.splits > 1:
        block = SUMMED_AT_ONCE // padded(tiling.splits)
        _add_splits_kernel[(triton.cdiv(out.numel(), block),)](
            sums, out, out.numel(), tiling.splits, block, launch_pdl=True
        )
    return out
