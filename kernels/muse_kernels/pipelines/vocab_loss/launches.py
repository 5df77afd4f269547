"""The launches: of the loss, of its gradients from what that kept, and of both at once for a small problem."""

from math import prod
from typing import Any, NamedTuple

import torch
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from muse_kernels.hopper.copies import BOX_COLUMNS
from muse_kernels.hopper.launch import H200_SMS
from muse_kernels.pipelines.boxes import BoxedLaunch, Describe, fits_tma
from muse_kernels.pipelines.heuristics import LogitPath, Tiling, fused_gradient_tiling, logit_path, slope_tiling
from muse_kernels.pipelines.plan import Buffer, Launch, Plan, Steps, Strides, planned, tile_for
from muse_kernels.pipelines.tiles import COPIED_ROWS, copying_kernel, has_aligned_rows, start_aligned
from muse_kernels.pipelines.vocab_loss.kernels import (
    STATISTICS,
    record_size,
    vocab_backward_kernel,
    vocab_logits_kernel,
    vocab_mean_kernel,
    vocab_persistent_kernel,
    vocab_products_kernel,
    vocab_rows_kernel,
    vocab_slopes_kernel,
    vocab_summing_kernel,
)

Tensor = torch.Tensor
INPUTS, SCALARS = ("hidden", "weight", "bias", "targets"), ("smoothing", "logit_scale", "z_scale")
SCALAR = Buffer((), torch.float32)
BAND_TILES = 16  # of rows, that the persistent programs work on together


class Terms(NamedTuple):
    smoothing: float
    logit_scale: float
    z_scale: float
    ignore_index: int


class Sizes(NamedTuple):
    rows: int
    width: int
    vocabulary: int
    ignore_index: int
    hidden: Strides
    weight: Strides
    bias: Strides
    starts_aligned: bool

    def logit_path(self) -> tuple[LogitPath, Tiling]:
        is_aligned = self.starts_aligned and fits_tma(self.width, self.weight)
        return logit_path(self.rows, self.width, self.vocabulary, is_aligned)

    @property
    def words(self) -> int:
        """How many words a tile of logits has."""
        return self.logit_path()[1].columns

    @property
    def tiles(self) -> int:
        return cdiv(self.vocabulary, self.words)

    def settings(self) -> dict[str, Any]:
        """What the kernels share."""
        sizes = {"rows": self.rows, "WIDTH": self.width, "VOCABULARY": self.vocabulary, "TILES": self.tiles}
        return sizes | {"WORDS": self.words, "IGNORE_INDEX": self.ignore_index, "WEIGHT_STRIDES": self.weight}

    def exponentials(self) -> Buffer:
        return Buffer((self.rows, self.tiles * self.words))


def _sizes(hidden: Tensor, weight: Tensor, bias: Tensor, ignore_index: int) -> Sizes:
    rows, width = hidden.shape
    strides = hidden.stride(), weight.stride(), bias.stride()
    return Sizes(rows, width, bias.numel(), ignore_index, *strides, start_aligned(hidden, weight))


def _boxes(rows: int) -> Describe:
    """A replay knows only boxes of that many columns."""
    return lambda matrix: TensorDescriptor.from_tensor(matrix, [rows, BOX_COLUMNS])


def _logit_steps(sizes: Sizes, keeps_exponentials: bool) -> Steps:
    rows, width, (path, tiling) = sizes.rows, sizes.width, sizes.logit_path()
    grid = tiling.grid(rows, sizes.vocabulary)
    settings = sizes.settings() | {"BIAS_STRIDE": sizes.bias[0], "ROWS": tiling.rows, "DEPTH": tiling.depth}
    settings |= {"warps": tiling.warps, "stages": tiling.stages}
    settings["exponentials"] = "exponentials" if keeps_exponentials else None
    if path is LogitPath.CUBLAS:
        return {}, [Launch(vocab_products_kernel, grid, **settings, products="hidden")]

    # Every tile of words loads the rows again.
    aligns = has_aligned_rows(width, sizes.weight) and not fits_tma(width, sizes.hidden)
    source, strides = ("aligned", (width, 1)) if aligns else ("hidden", sizes.hidden)
    multiply = Launch(vocab_logits_kernel, grid, **settings, hidden=source, HIDDEN_STRIDES=strides)
    if path is LogitPath.PERSISTENT:
        boxes, programs = {source: _boxes(tiling.rows), "weight": _boxes(tiling.columns)}, min(prod(grid), H200_SMS)
        multiply = BoxedLaunch(boxes, vocab_persistent_kernel, (programs,), **settings, hidden=source, BAND=BAND_TILES)
    if not aligns:
        return {}, [multiply]
    bands = cdiv(rows, COPIED_ROWS.value)
    align = Launch(copying_kernel, (bands,), **sizes.settings(), source="hidden", STRIDES=sizes.hidden)
    return {"aligned": Buffer((rows, width))}, [align, multiply]


@planned
def _fused_plan(sizes: Sizes) -> Plan | None:
    rows, width, tiles = sizes.rows, sizes.width, sizes.tiles
    if not (tiling := fused_gradient_tiling(rows, width)):
        return None
    tiles_per_split = cdiv(tiles, tiling.splits)
    splits, summed_columns = cdiv(tiles, tiles_per_split), tile_for(width, 32, 64)
    scratch, launches = _logit_steps(sizes, keeps_exponentials=True)
    scratch["exponentials"] = sizes.exponentials()
    scratch["sums"] = Buffer((rows * (record_size(tiles) + splits * width),), torch.float32)
    multiply = Launch(
        vocab_slopes_kernel,
        tiling._replace(splits=splits).grid(rows, width),
        tiling.warps,
        **sizes.settings(),
        tiles_per_split=tiles_per_split,
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        DEPTH=tiling.depth,
        TILES_AT_ONCE=tile_for(tiles, 32, 128),
        STAGES=tiling.stages,
    )
    add = Launch(
        vocab_summing_kernel,
        (rows, cdiv(width, summed_columns)),
        **sizes.settings(),
        splits=splits,
        SPLITS=tile_for(splits, 4, 64),
        COLUMNS=summed_columns,
    )
    outputs = {"loss": SCALAR, "gradient": Buffer((rows, width))}
    return Plan(INPUTS, outputs, scratch, [*launches, multiply, add], SCALARS)


@planned
def _forward_plan(sizes: Sizes, keeps: bool) -> tuple[Plan, bool]:
    """And whether it takes the FP32 products in place of `hidden`."""
    scratch, launches = _logit_steps(sizes, keeps)
    sums = {"sums": Buffer((sizes.rows, record_size(sizes.tiles)), torch.float32), "share": SCALAR}
    launches += [
        Launch(vocab_rows_kernel, (sizes.rows,), **sizes.settings(), TILES_AT_ONCE=tile_for(sizes.tiles, 128, 1024)),
        Launch(vocab_mean_kernel, (1,), 8, **sizes.settings()),
    ]
    kept = {"exponentials": sizes.exponentials()} | sums if keeps else {}
    plan = Plan(INPUTS, {"loss": SCALAR} | kept, scratch if keeps else scratch | sums, launches, SCALARS)
    return plan, sizes.logit_path()[0] is LogitPath.CUBLAS


@planned
def _backward_plan(
    shape: torch.Size, tiles: int, vocabulary: int, ignore_index: int, has_upstream: bool, sums_bias: bool
) -> Plan:
    """`shape` is that of the exponentials."""
    rows, words = shape[0], shape[1] // tiles
    tiling = slope_tiling(rows, tiles, words)
    launch = Launch(
        vocab_backward_kernel,
        (tiles, 1, tiling.splits),
        tiling.warps,
        upstream="upstream" if has_upstream else None,
        bias_sums="bias_sums" if sums_bias else None,
        rows=rows,
        IGNORE_INDEX=ignore_index,
        VOCABULARY=vocabulary,
        TILES=tiles,
        ROWS=tiling.rows,
        WORDS=words,
    )
    outputs = {"slopes": Buffer(tuple(shape))}
    if sums_bias:
        dtype = torch.float32 if tiling.splits > 1 else torch.bfloat16
        outputs["bias_sums"] = Buffer((tiling.splits, vocabulary), dtype)
    inputs = ["exponentials", "sums", "share", "targets", *["upstream"] * has_upstream]
    return Plan(inputs, outputs, {}, [launch], SCALARS)


def _fp32_products(hidden: Tensor, weight: Tensor) -> Tensor:
    with torch.autocast(hidden.device.type, enabled=False):
        if hidden.is_cuda:
            return torch.mm(hidden, weight.T, out_dtype=torch.float32)
        return hidden.float() @ weight.float().T


def run_vocab_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, terms: Terms, keeps: bool
) -> tuple[Tensor, ...]:
    """The loss and, if it `keeps`, what `run_vocab_backward` needs. `targets` is contiguous."""
    plan, takes_products = _forward_plan(_sizes(hidden, weight, bias, terms.ignore_index), keeps)
    return plan(_fp32_products(hidden, weight) if takes_products else hidden, weight, bias, targets, scalars=terms[:3])


def _bias_gradient(split_sums: Tensor) -> Tensor:
    return split_sums.sum(0).bfloat16() if len(split_sums) > 1 else split_sums[0]


def run_vocab_backward(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    terms: Terms,
    kept: list[Tensor],
    upstream: Tensor | None,
    wanted: tuple[bool, ...],
) -> tuple[Tensor | None, ...]:
    """The gradients for `hidden`, `weight` and `bias`, or None for each that is not `wanted`."""
    wants_hidden, wants_weight, wants_bias = wanted
    exponentials, sums, _ = kept
    tiles = sums.shape[1] // STATISTICS.value - 1  # as the forward pass had them, wherever its inputs lie now
    plan = _backward_plan(exponentials.shape, tiles, len(weight), terms.ignore_index, upstream is not None, wants_bias)
    padded, *bias_sums = plan(*kept, targets, *([] if upstream is None else [upstream]), scalars=terms[:3])
    slopes, of_bias = padded[:, : len(weight)], _bias_gradient(*bias_sums) if wants_bias else None
    with torch.autocast(hidden.device.type, enabled=False):
        return slopes @ weight if wants_hidden else None, slopes.T @ hidden if wants_weight else None, of_bias


def run_vocab_loss_grad(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    targets: Tensor,
    smoothing: float,
    logit_scale: float,
    z_scale: float,
    ignore_index: int,
) -> tuple[Any, ...]:
    """`targets` is contiguous."""
    if plan := _fused_plan(_sizes(hidden, weight, bias, ignore_index)):
        return plan(hidden, weight, bias, targets, scalars=(smoothing, logit_scale, z_scale))
    terms = Terms(smoothing, logit_scale, z_scale, ignore_index)
    loss, *kept = run_vocab_loss(hidden, weight, bias, targets, terms, keeps=True)
    return loss, run_vocab_backward(hidden, weight, targets, terms, kept, None, (True, False, False))[0]
