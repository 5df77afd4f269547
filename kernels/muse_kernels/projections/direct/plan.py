"""What the direct kernel knows at compile time, and each CTA's share of the product."""

from typing import NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.wgmma import SWIZZLE_PERIOD
from muse_kernels.projections.blocks import Blocks

STRIP_ROWS = gl.constexpr(16)
GROUP_TOKENS = gl.constexpr(8)  # an MMA's N
GROUP_BYTES = SWIZZLE_PERIOD  # a block of K of a group's x
TILE_SUMS_BYTES = gl.constexpr(512)  # a strip's FP32 sums for a group


class DirectTiling(NamedTuple):
    tokens: int  # 8 or 16
    strips: int  # of a CTA: 1 or 2
    warps: int  # which share out the CTA's part of K
    depth: int  # blocks that a warp loads at once
    splits: int = 1  # CTAs along K, which form a cluster
    registers: int = 128  # at most. Fewer let an SM hold more CTAs.


class DirectPlan(NamedTuple):
    n: gl.constexpr
    parts: gl.constexpr
    k_blocks: gl.constexpr
    block_bytes: gl.constexpr
    groups: gl.constexpr
    strips: gl.constexpr
    depth: gl.constexpr
    splits: gl.constexpr
    rounds: gl.constexpr
    is_ragged: gl.constexpr  # the last round reaches past K
    warp_bytes: gl.constexpr  # of shared memory, for a round's x and at the end for the sums


class DirectBuffers(NamedTuple):
    weights: Blocks
    x: torch.Tensor
    out: torch.Tensor  # as words
    bias: torch.Tensor | None


def plan_direct(n: int, parts: int, weights: Blocks, tiling: DirectTiling) -> DirectPlan:
    _, k_blocks, block_words = weights.words.shape
    groups, round_blocks = tiling.tokens // GROUP_TOKENS.value, tiling.splits * tiling.warps * tiling.depth
    return DirectPlan(
        n=n,
        parts=parts,
        k_blocks=k_blocks,
        block_bytes=4 * block_words,
        groups=groups,
        strips=tiling.strips,
        depth=tiling.depth,
        splits=tiling.splits,
        rounds=triton.cdiv(k_blocks, round_blocks),
        is_ragged=k_blocks % round_blocks != 0,
        warp_bytes=groups * max(tiling.depth * GROUP_BYTES.value, tiling.strips * TILE_SUMS_BYTES.value),
    )


@gluon.jit
def first_strip(plan: DirectPlan) -> gl.tensor:
    return (gl.program_id(0).to(gl.uint32) // plan.splits * plan.strips).to(gl.int32)


@gluon.jit
def split_rank(plan: DirectPlan) -> gl.tensor:
    return (gl.program_id(0).to(gl.uint32) % plan.splits).to(gl.int32)
