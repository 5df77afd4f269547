"""The three launches and their tiles."""

from typing import Any, NamedTuple

import torch
from triton import cdiv

from muse_kernels.hopper.launch import H200_SMS
from muse_kernels.pipelines.launch import Launch, Strides, planned, tile_for
from muse_kernels.pipelines.tiles import has_aligned_rows
from muse_kernels.pipelines.vocab_loss.kernels import (
    record_size,
    vocab_logits_kernel,
    vocab_slopes_kernel,
    vocab_summing_kernel,
)

WORDS = 128  # of the vocabulary, in a tile


class LossPlan(NamedTuple):
    tiles: int
    floats: int  # of `sums`
    logits: Launch
    slopes: Launch
    sums: Launch


@planned
def _plan(shape: torch.Size, vocabulary: int, ignore_index: int, keeps_slopes: bool, *strides: Strides) -> LossPlan:
    (rows, width), tiles = shape, cdiv(vocabulary, WORDS)
    tile = tile_for(rows, 16, 64)
    columns = tile_for(width, 32, 512 if tile == 64 else 256)  # every tile of columns works out the slopes again
    grid = cdiv(rows, tile), cdiv(width, columns)
    tiles_per_split = cdiv(tiles, max(1, H200_SMS // (grid[0] * grid[1])))
    splits, summed_columns = cdiv(tiles, tiles_per_split), tile_for(width, 32, 64)
    is_aligned = has_aligned_rows(width, strides[1])  # otherwise every element that is loaded takes a register
    logit_rows = 128 if grid[0] % 2 == 0 else tile
    sizes: dict[str, Any] = {"rows": rows, "WIDTH": width, "TILES": tiles}
    tiling: dict[str, Any] = sizes | {"VOCABULARY": vocabulary, "WEIGHT_STRIDES": strides[1], "WORDS": WORDS}
    return LossPlan(
        tiles=tiles,
        floats=rows * (record_size(tiles) + splits * width),
        logits=Launch(
            vocab_logits_kernel,
            (cdiv(rows, logit_rows), tiles),
            warps=8 if logit_rows == 128 or not is_aligned else 4,
            **tiling,
            HIDDEN_STRIDES=strides[0],
            BIAS_STRIDE=strides[2][0],
            ROWS=logit_rows,
            DEPTH=64 if is_aligned else 32,
        ),
        slopes=Launch(
            vocab_slopes_kernel,
            (*grid, splits),
            warps=8,
            **tiling,
            tiles_per_split=tiles_per_split,
            IGNORE_INDEX=ignore_index,
            KEEPS_SLOPES=keeps_slopes,
            ROWS=tile,
            COLUMNS=columns,
            DEPTH=64,
            TILES_AT_ONCE=tile_for(tiles, 32, 128),
        ),
        sums=Launch(
            vocab_summing_kernel,
            (rows, cdiv(width, summed_columns)),
            **sizes,
            splits=splits,
            IGNORE_INDEX=ignore_index,
            SPLITS=tile_for(splits, 4, 64),
            COLUMNS=summed_columns,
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
    sums = hidden.new_empty(plan.floats, dtype=torch.float32)
    plan.logits(hidden, weight, bias, targets, exponentials, sums, scalars=(logit_scale,))
    kept_slopes = exponentials if slopes is None else slopes
    plan.slopes(exponentials, sums, weight, targets, kept_slopes, scalars=(smoothing, z_scale))
    loss, gradient = sums.new_empty(()), hidden.new_empty(rows, width)
    plan.sums(sums, targets, loss, gradient, scalars=(logit_scale,))
    return loss, gradient
