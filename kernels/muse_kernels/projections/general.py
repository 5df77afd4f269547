"""out = x @ W.T for any shape, in plain Triton.

With few tokens the weights dominate the time, so they are the MMA's wide operand and each program
streams a band of their rows once. Where there are too few bands to fill the GPU, K is split as
well, and the last split adds the others' sums in a fixed order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from muse_kernels.hopper.compile_time import padded
from muse_kernels.hopper.launch import wait_for_inputs
from muse_kernels.hopper.mailbox import collect, post
from muse_kernels.hopper.scratch import zeroed_scratch


class LinearTiling(NamedTuple):
    rows: int  # of the weights, in a band; any number, so that the bands can match the SM count
    tokens: int
    depth: int  # along K, in one step
    stages: int  # enough bytes in flight to cover DRAM latency
    warps: int = 4
    splits: int = 1
    warp_splits: int = 1  # a band too narrow to share out by rows gives each warp its own part of every step


@triton.jit
def _band_product(
    weight_rows: tl.tensor,
    has_row: tl.tensor,
    token_rows: tl.tensor,
    has_token: tl.tensor,
    K: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
    WARP_SPLITS: tl.constexpr,
) -> tl.tensor:
    """This split's share of `[rows, tokens]`."""
    STEPS: tl.constexpr = (K + SPLITS * DEPTH - 1) // (SPLITS * DEPTH)
    k = tl.program_id(2) * STEPS * DEPTH + tl.arange(0, DEPTH)
    if WARP_SPLITS == 1:
        weight_k, token_k = k[None, :], k[:, None]
        total = tl.zeros([has_row.shape[0], has_token.shape[0]], tl.float32)
    else:
        k = tl.program_id(2) * STEPS * DEPTH + tl.arange(0, WARP_SPLITS)[:, None] * (DEPTH // WARP_SPLITS)
        k += tl.arange(0, DEPTH // WARP_SPLITS)[None, :]
        weight_k, token_k = k[:, None, :], k[:, :, None]
        total = tl.zeros([WARP_SPLITS, has_row.shape[0], has_token.shape[0]], tl.float32)
    for step in range(STEPS):
        weight_mask, token_mask = has_row[:, None], has_token[None, :]
        if STEPS * DEPTH * SPLITS != K:
            weight_mask &= weight_k + step * DEPTH < K
            token_mask &= token_k + step * DEPTH < K
        weights = tl.load(weight_rows[:, None] + weight_k + step * DEPTH, weight_mask, 0.0)
        total = tl.dot(weights, tl.load(token_rows[None, :] + token_k + step * DEPTH, token_mask, 0.0), total)
    if WARP_SPLITS > 1:
        total = tl.sum(total, 0)
    return total


@triton.jit
def _add_other_splits(total: tl.tensor, mailbox: tl.tensor, mask: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    """The whole sum in the last split. The others post theirs."""
    HEIGHT: tl.constexpr = total.shape[0]
    WIDTH: tl.constexpr = total.shape[1]
    tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    slots = mailbox + tile * SPLITS * HEIGHT * WIDTH + tl.arange(0, HEIGHT)[:, None] * WIDTH + tl.arange(0, WIDTH)
    if tl.program_id(2) < SPLITS - 1:
        post(slots + tl.program_id(2) * HEIGHT * WIDTH, total.to(tl.int32, bitcast=True), mask)
    else:
        split = tl.arange(0, padded(SPLITS - 1))[:, None, None]
        words = collect(slots + split * HEIGHT * WIDTH, mask & (split < SPLITS - 1))
        total += tl.sum(words.to(tl.float32, bitcast=True), 0)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _linear_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    mailbox: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
    WARP_SPLITS: tl.constexpr,
) -> None:
    BAND: tl.constexpr = padded(ROWS)
    row = tl.program_id(1) * ROWS + tl.arange(0, BAND)
    has_row = (tl.arange(0, BAND) < ROWS) & (row < N * PARTS)
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    wait_for_inputs()
    weight_rows, token_rows = weight + row.to(tl.int64) * K, x + token.to(tl.int64) * K
    total = _band_product(weight_rows, has_row, token_rows, token < tokens, K, DEPTH, SPLITS, WARP_SPLITS)
    if PARTS > 1:
        total = tl.sum(total.reshape(BAND // PARTS, PARTS, TOKENS), 1)

    column = tl.program_id(1) * (ROWS // PARTS) + tl.arange(0, BAND // PARTS)
    has_column = (tl.arange(0, BAND // PARTS) < ROWS // PARTS) & (column < N)
    if SPLITS > 1:
        total = _add_other_splits(total, mailbox, has_column[:, None], SPLITS)
    if tl.program_id(2) == SPLITS - 1:
        tl.store(out + token.to(tl.int64)[None, :] * N + column[:, None], total, has_column[:, None] & (token < tokens))


def general_linear(x: torch.Tensor, weight: torch.Tensor, tiling: LinearTiling) -> torch.Tensor:
    """`weight` is BF16 `[n, parts, k]`. Two parts are the halves of an FP32 weight, and give an FP32 output."""
    tokens, (n, parts, k) = len(x), weight.shape
    out = x.new_empty(tokens, n, dtype=torch.bfloat16 if parts == 1 else torch.float32)
    grid = triton.cdiv(tokens, tiling.tokens), triton.cdiv(n * parts, tiling.rows), tiling.splits
    tile_words = padded(tiling.rows) * tiling.tokens if tiling.splits > 1 else 0
    mailbox = zeroed_scratch(grid[0] * grid[1] * grid[2] * tile_words, x.device)
    _linear_kernel[grid](
        *(x, weight, out, mailbox, tokens, n, k, parts),
        *(tiling.rows, tiling.tokens, tiling.depth, tiling.splits, tiling.warp_splits),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        launch_pdl=True,
    )
    return out
