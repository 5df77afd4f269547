"""The launches and their tiles."""

from typing import Any

import torch
from triton import cdiv

from muse_kernels.hopper.launch import H200_SMS
from muse_kernels.pipelines.plan import Buffer, Launch, Plan, Strides, planned, tile_for
from muse_kernels.pipelines.tiles import COPIED_ROWS, copying_kernel, has_aligned_rows
from muse_kernels.pipelines.vocab_loss.kernels import (
    record_size,
    vocab_logits_kernel,
    vocab_slopes_kernel,
    vocab_summing_kernel,
)

WORDS = 128  # of the vocabulary, in a tile


@planned
def _plan(shape: torch.Size, vocabulary: int, ignore_index: int, keeps_slopes: bool, *strides: Strides) -> Plan:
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
    aligns = is_aligned and not has_aligned_rows(width, strides[0])  # every tile of words loads the rows again
    scratch = {
        "aligned": Buffer((rows if aligns else 0, width)),
        "exponentials": Buffer((rows, tiles * WORDS)),
        "sums": Buffer((rows * (record_size(tiles) + splits * width),), torch.float32),
    }
    outputs = {"loss": Buffer((), torch.float32), "gradient": Buffer((rows, width))}
    outputs |= {"kept_slopes": Buffer((rows, vocabulary))} if keeps_slopes else {}
    align = Launch(copying_kernel, (cdiv(rows, COPIED_ROWS.value),), source="hidden", **sizes, STRIDES=strides[0])
    launches = (
        *([align] if aligns else []),
        Launch(
            vocab_logits_kernel,
            (cdiv(rows, logit_rows), tiles),
            warps=8 if logit_rows == 128 or not is_aligned else 4,
            **tiling,
            hidden="aligned" if aligns else "hidden",
            HIDDEN_STRIDES=(width, 1) if aligns else strides[0],
            BIAS_STRIDE=strides[2][0],
            ROWS=logit_rows,
            DEPTH=64 if is_aligned else 32,
        ),
        Launch(
            vocab_slopes_kernel,
            (*grid, splits),
            warps=8,
            **tiling,
            tiles_per_split=tiles_per_split,
            IGNORE_INDEX=ignore_index,
            kept_slopes="kept_slopes" if keeps_slopes else None,
            ROWS=tile,
            COLUMNS=columns,
            DEPTH=64,
            TILES_AT_ONCE=tile_for(tiles, 32, 128),
        ),
        Launch(
            vocab_summing_kernel,
            (rows, cdiv(width, summed_columns)),
            **sizes,
            splits=splits,
            IGNORE_INDEX=ignore_index,
            SPLITS=tile_for(splits, 4, 64),
            COLUMNS=summed_columns,
        ),
    )
    inputs, scalars = ("hidden", "weight", "bias", "targets"), ("smoothing", "logit_scale", "z_scale")
    return Plan(inputs, outputs, scratch, launches, scalars)


def run_vocab_loss_grad(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    targets: torch.Tensor,
    smoothing: float,
    logit_scale: float,
    z_scale: float,
    ignore_index: int,
    keeps_slopes: bool = False,
) -> tuple[torch.Tensor, ...]:
    """`targets` is contiguous. The slopes come third, as BF16: each row's loss's gradient by its logits."""
    plan = _plan(
        hidden.shape, bias.numel(), ignore_index, keeps_slopes, hidden.stride(), weight.stride(), bias.stride()
    )
    return plan(hidden, weight, bias, targets, scalars=(smoothing, logit_scale, z_scale))
