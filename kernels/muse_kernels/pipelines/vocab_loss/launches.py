"""The three launches and their tiles."""

from typing import Any, NamedTuple

import torch
from triton import cdiv

from muse_kernels.hopper.launch import H200_SMS
from muse_kernels.pipelines.launch import Launch, Strides, planned, tile_for
from muse_kernels.pipelines.vocab_loss.kernels import (
    STATISTICS,
    vocab_logits_kernel,
    vocab_slopes_kernel,
    vocab_summing_kernel,
)

WORDS = 128  # of the vocabulary, in a tile


class LossPlan(NamedTuple):
    tiles: int
    splits: int
    logits: Launch
    slopes: Launch
    sums: Launch


@planned
def _plan(shape: torch.Size, vocabulary: int, ignore_index: int, keeps_slopes: bool, *strides: Strides) -> LossPlan:
    (rows, width), tiles = shape, cdiv(vocabulary, WORDS)
    tile, columns = tile_for(rows, 16, 64), tile_for(width, 32, 128)
    grid, warps = (cdiv(rows, tile), cdiv(width, columns)), 8 if tile == 64 else 4
    tiles_per_split = cdiv(tiles, cdiv(2 * H200_SMS, grid[0] * grid[1]))
    splits, sizes = cdiv(tiles, tiles_per_split), {"rows": rows, "WIDTH": width}
    tiling: dict[str, Any] = sizes | {
        "VOCABULARY": vocabulary,
        "WEIGHT_STRIDES": strides[1],
        "TILES": tiles,
        "ROWS": tile,
        "WORDS": WORDS,
    }
    return LossPlan(
        tiles=tiles,
        splits=splits,
        logits=Launch(
            vocab_logits_kernel,
            (grid[0], tiles),
            warps=warps,
            **tiling,
            HIDDEN_STRIDES=strides[0],
            BIAS_STRIDE=strides[2][0],
            DEPTH=32,
        ),
        slopes=Launch(
            vocab_slopes_kernel,
            (*grid, splits),
            warps=8,
            **tiling,
            tiles_per_split=tiles_per_split,
            IGNORE_INDEX=ignore_index,
            KEEPS_SLOPES=keeps_slopes,
            COLUMNS=columns,
        ),
        sums=Launch(
            vocab_summing_kernel,
            (rows, grid[1]),
            **sizes,
            splits=splits,
            IGNORE_INDEX=ignore_index,
            SPLITS=tile_for(splits, 4, 32),
            COLUMNS=columns,
        ),
    )


def run_vocab_loss_grad(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    targets: torch.Tensor,
    smoothing: float,
    logit_scale: float,
    z_scale: float,
    ignore_index: int,
    slopes: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`targets` is contiguous. BF16 `slopes [rows, vocabulary]` gets each row's loss's gradient by its logits."""
    (rows, width), strides = hidden.shape, (hidden.stride(), weight.stride(), bias.stride())
    plan = _plan(hidden.shape, bias.numel(), ignore_index, slopes is not None, *strides)
    exponentials = hidden.new_empty(rows, plan.tiles * WORDS)
    statistics = hidden.new_empty(rows, STATISTICS.value, plan.tiles, dtype=torch.float32)
    plan.logits(hidden, weight, bias, targets, exponentials, statistics, scalars=(logit_scale,))
    partials, losses = statistics.new_empty(plan.splits, rows, width), statistics.new_empty(rows)
    kept_slopes = exponentials if slopes is None else slopes
    plan.slopes(exponentials, statistics, weight, targets, partials, losses, kept_slopes, scalars=(smoothing, z_scale))
    loss, gradient = statistics.new_empty(()), hidden.new_empty(rows, width)
    plan.sums(partials, losses, targets, loss, gradient, scalars=(logit_scale,))
    return loss, gradient
