"""What the direct kernel knows at compile time, and each CTA's share of the product."""

from typing import NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import rounded_up
from muse_kernels.hopper.shared_layout import SharedLayout
from muse_kernels.hopper.wgmma import SWIZZLE_PERIOD
from muse_kernels.projections.blocks import PLAIN_BLOCK_BYTES, ROW_BLOCK_WORDS, Blocks

STRIP_ROWS = gl.constexpr(16)
GROUP_TOKENS = gl.constexpr(8)  # an MMA's N
GROUP_BYTES = SWIZZLE_PERIOD  # a block of K of a group's x
TILE_SUMS_BYTES = gl.constexpr(512)  # a strip's FP32 sums for a group


class DirectTiling(NamedTuple):
    tokens: int  # 8, 16 or 32
    strips: int  # in a CTA: 1 or 2
    warps: int  # They share out the CTA's part of K.
    depth: int  # blocks that a warp loads at once
    splits: int = 1  # CTAs along K, which form a cluster
    registers: int = 128  # the most for a thread. Fewer let an SM hold more CTAs.


class DirectPlan(NamedTuple):
    n: gl.constexpr
    parts: gl.constexpr
    k_blocks: gl.constexpr
    block_bytes: gl.constexpr
    is_row_major: gl.constexpr  # the weights are in torch's own layout
    groups: gl.constexpr
    strips: gl.constexpr
    depth: gl.constexpr
    splits: gl.constexpr
    rounds: gl.constexpr
    is_ragged: gl.constexpr  # the last round reaches past K
    warp_bytes: gl.constexpr  # A warp's area of shared memory holds a round's x, and at the end its sums.
    # Offsets in shared memory, which starts with the warps' areas.
    inbox_barrier: gl.constexpr
    inboxes: gl.constexpr  # for each tile that the CTA owns, the sums of every CTA of the cluster
    shared_bytes: gl.constexpr


class DirectBuffers(NamedTuple):
    weights: Blocks
    x: torch.Tensor
    out: torch.Tensor  # as words
    bias: torch.Tensor | None


def plan_direct(n: int, parts: int, weights: Blocks, tiling: DirectTiling) -> DirectPlan:
    _, k_blocks, block_words = weights.words.shape
    is_row_major = block_words == ROW_BLOCK_WORDS.value
    groups = tiling.tokens // GROUP_TOKENS.value
    round_blocks = tiling.splits * tiling.warps * tiling.depth
    warp_bytes = groups * max(tiling.depth * GROUP_BYTES.value, tiling.strips * TILE_SUMS_BYTES.value)
    inboxes = rounded_up(tiling.strips * groups, tiling.splits) if tiling.splits > 1 else 0
    smem = SharedLayout(warp_areas=tiling.warps * warp_bytes, inbox_barrier=128, inboxes=inboxes * TILE_SUMS_BYTES)
    return DirectPlan(
        n=n,
        parts=parts,
        k_blocks=k_blocks,
        block_bytes=PLAIN_BLOCK_BYTES.value if is_row_major else 4 * block_words,
        is_row_major=is_row_major,
        groups=groups,
        strips=tiling.strips,
        depth=tiling.depth,
        splits=tiling.splits,
        rounds=triton.cdiv(k_blocks, round_blocks),
        is_ragged=k_blocks % round_blocks != 0,
        warp_bytes=warp_bytes,
        inbox_barrier=smem["inbox_barrier"],
        inboxes=smem["inboxes"],
        shared_bytes=smem.size,
    )


@gluon.jit
def first_strip(plan: DirectPlan) -> gl.tensor:
    return (gl.program_id(0).to(gl.uint32) // plan.splits * plan.strips).to(gl.int32)


@gluon.jit
def split_rank(plan: DirectPlan) -> gl.tensor:
    return (gl.program_id(0).to(gl.uint32) % plan.splits).to(gl.int32)
