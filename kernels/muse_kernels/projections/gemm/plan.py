"""What the GEMM knows at compile time, its arguments, and its ring in shared memory."""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import PipelineState, make_pipeline_state
from muse_kernels.hopper.memory import MOST_SHARED_BYTES, shared_base
from muse_kernels.hopper.wgmma import SWIZZLE_PERIOD
from muse_kernels.projections.blocks import BLOCK_N, Blocks
from muse_kernels.projections.skinny.plan import BLOCK_ROW_BYTES

GEMM_N_TILES = gl.constexpr(2)  # of a CTA
GEMM_CTA_N = gl.constexpr(GEMM_N_TILES * BLOCK_N)
GEMM_WARPS = gl.constexpr(4 * GEMM_N_TILES)  # that multiply
ROUND_BLOCKS = gl.constexpr(2)  # along K, which the mainloop takes at once
BOX_TOKENS = 32  # of one copy of x, or half as many where that fits a tile exactly
MOST_GEMM_STAGES = gl.constexpr(8)
GEMM_BARRIERS_AT = gl.constexpr(MOST_SHARED_BYTES - 1024)  # after the stages


class GemmTiling(NamedTuple):
    heights: tuple[int, ...]  # of a tile, each with its own code. Of several, the kernel picks one by the tokens.
    # With a single height, the tiles that do not fill the last wave can be split along K.
    leading_parts: int = 0  # of such a tile, each of which has a CTA to itself
    part_rounds: int = 0  # of each of those. Any rounds after them are the tile's tail.


class GemmPlan(NamedTuple):
    heights: gl.constexpr
    box_tokens: gl.constexpr  # A tile's last box may reach into the next tile.
    block_bytes: gl.constexpr


class SplitTiles(NamedTuple):
    """The output's last tiles, whose K several CTAs share."""

    tiles: int
    leading_parts: int
    part_rounds: int
    slots: int  # one for each part but a tile's first
    partials: torch.Tensor | None  # the int32 words of those slots, or None if the kernel can split no tile


class GemmProblem(NamedTuple):
    weights: Blocks
    bias: torch.Tensor | None
    out: torch.Tensor
    m: int
    n: int
    k_blocks: int
    tile_m: int
    split: SplitTiles


@gluon.jit
def gemm_x_bytes(tile_m: gl.tensor, plan: GemmPlan) -> gl.tensor:
    return ((tile_m + plan.box_tokens - 1) & -plan.box_tokens) * BLOCK_ROW_BYTES


@gluon.jit
def gemm_stage_bytes(tile_m: gl.tensor, plan: GemmPlan) -> gl.tensor:
    """A stage has a block of K: the tokens', then each N tile's. The swizzle needs the alignment."""
    return (gemm_x_bytes(tile_m, plan) + GEMM_N_TILES * plan.block_bytes + (SWIZZLE_PERIOD - 1)) & -SWIZZLE_PERIOD


@gluon.jit
def gemm_pipeline(tile_m: gl.tensor, plan: GemmPlan) -> PipelineState:
    stages = gl.minimum(GEMM_BARRIERS_AT // gemm_stage_bytes(tile_m, plan), MOST_GEMM_STAGES)
    return make_pipeline_state(shared_base() + GEMM_BARRIERS_AT, stages)
