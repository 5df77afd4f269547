"""A linear layer, by whichever path is the quickest for its shape."""

from typing import NamedTuple

import torch

from muse_kernels.hopper.launch import H200_SMS, INTERPRETED, sm_count
from muse_kernels.projections.blocks import Blocks, packed_blocks, plain_blocks, row_major_blocks
from muse_kernels.projections.direct.kernel import direct_linear
from muse_kernels.projections.gemm.kernel import packed_gemm
from muse_kernels.projections.gemm.plan import GemmTiling
from muse_kernels.projections.general import general_linear
from muse_kernels.projections.heuristics import (
    blocks_tiling,
    direct_tiling,
    epilogue_tiling,
    general_tiling,
    is_packed_shape,
    most_row_major_tokens,
    output_tile,
    prefers_blocks,
    row_major_tiling,
    skinny_tiling,
)
from muse_kernels.projections.skinny.kernel import Epilogue, skinny_linear, skinny_linear_into
from muse_kernels.projections.tiled import tiled_linear


class LinearWeight(NamedTuple):
    rows: torch.Tensor  # BF16 or FP16 [n, parts, k]
    blocks: Blocks | None  # the same for the direct and skinny kernels, where they have a tiling for it
    bias: torch.Tensor | None = None  # [n], in the output's dtype


def linear_from_rows(rows: torch.Tensor) -> LinearWeight:
    n, parts, k = rows.shape
    if INTERPRETED or rows.dtype != torch.bfloat16 or not is_packed_shape(n, k, parts):
        return LinearWeight(rows, None)
    # The low halves of FP32 weights have so many escapes that packing them costs more time than it saves.
    return LinearWeight(rows, (packed_blocks(rows[:, 0]) if parts == 1 else None) or plain_blocks(rows.flatten(0, 1)))


def prepare_linear(weight: torch.Tensor) -> LinearWeight:
    """An FP32 `weight [n, k]` becomes two BF16 parts, a high and a low half, which keep 16 bits of it."""
    if weight.dtype != torch.float32:
        return linear_from_rows(weight[:, None])
    high = weight.bfloat16()
    return linear_from_rows(torch.stack([high, (weight - high).bfloat16()], dim=1))


def cublas_linear(x: torch.Tensor, rows: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Multiplies in the dtype of `x`, as the kernels do. Even autocast leaves a call with `out` alone."""
    out = x.new_empty(len(x), len(rows))
    return torch.mm(x, rows.T, out=out) if bias is None else torch.addmm(bias, x, rows.T, out=out)


def most_tokens_from_rows(rows: torch.Tensor) -> int:
    """Returns the largest batch that the direct kernel takes from a weight's rows, or 0."""
    n, parts, k = rows.shape
    is_readable = rows.dtype == torch.bfloat16 and parts == 1 and rows.is_contiguous() and rows.data_ptr() % 16 == 0
    return most_row_major_tokens(n, k) if is_readable and not INTERPRETED else 0


def linear_of_blocks(x: torch.Tensor, weight: LinearWeight, prefetch: int = 0) -> torch.Tensor:
    """Reads only the shape of the weight's rows. With `prefetch`, it may read that many bytes of the blocks early."""
    (n, parts, k), blocks = weight.rows.shape, weight.blocks
    assert blocks
    if not prefetch and (few := direct_tiling(len(x), n, k, parts)):
        return direct_linear(x, blocks, n, parts, few, weight.bias)
    tiling = blocks_tiling(len(x), n, k, parts, sm_count(x.device))
    if isinstance(tiling, GemmTiling):
        return packed_gemm(x, blocks, n, tiling, weight.bias)
    return skinny_linear(x, blocks, n, parts, tiling, prefetch, weight.bias)


def linear(x: torch.Tensor, weight: LinearWeight, n: int | None = None) -> torch.Tensor:
    """`x [tokens, k]` times the first `n` rows of the weight, in that weight's original dtype."""
    rows, bias = weight.rows[:n], None if weight.bias is None else weight.bias[:n]
    n, parts, k = rows.shape
    if weight.blocks and prefers_blocks(len(x), n, k, parts):
        return linear_of_blocks(x, LinearWeight(rows, weight.blocks, bias))
    if weight.blocks and rows.data_ptr() % 16 == 0 and (tile := output_tile(len(x), n, k, parts)):  # as TMA needs
        return tiled_linear(x, rows[:, 0], tile, bias)
    if len(x) <= most_tokens_from_rows(rows):
        return direct_linear(x, row_major_blocks(rows[:, 0]), n, 1, row_major_tiling(len(x), k), bias)
    if parts == 1 and not INTERPRETED:
        return cublas_linear(x, rows[:, 0], bias)
    return general_linear(x, rows, general_tiling(len(x)), bias)


def takes_epilogue(tokens: int, weight: LinearWeight) -> bool:
    """Whether `linear_into` serves this product, or could take this weight as a fused router."""
    n, parts, k = weight.rows.shape
    has_room = sm_count(weight.rows.device) >= H200_SMS
    return has_room and weight.blocks is not None and skinny_tiling(tokens, n, k, parts) is not None


def linear_into(epilogue: Epilogue, x: torch.Tensor, weight: LinearWeight, n: int | None = None) -> None:
    """`linear` in the middle of a chain of kernels: it starts on its weights early, and its rows go to `epilogue`."""
    n, parts, k = weight.rows[:n].shape
    assert weight.blocks and parts == 1 and weight.bias is None
    skinny_linear_into(epilogue, x, weight.blocks, n, *epilogue_tiling(len(x), n, k))
