"""What the banded kernel knows at compile time, its buffers, and each CTA's share of the product."""

from typing import NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import PipelineState, make_pipeline_state
from muse_kernels.hopper.compile_time import rounded_up
from muse_kernels.hopper.memory import MOST_SHARED_BYTES, shared_base
from muse_kernels.projections.banded.blocks import BAND_HEIGHT, BLOCK_DEPTH, PLAIN_BLOCK_BYTES, Blocks

BLOCK_ROW_BYTES = gl.constexpr(2 * BLOCK_DEPTH)  # of x
PAIR_BYTES = gl.constexpr(512)  # a band's FP32 sums for two tokens
START_BARRIER, MULTIPLIED_BARRIER, SUMS_BARRIER = gl.constexpr(8), gl.constexpr(9), gl.constexpr(10)
LARGEST_SEPARATE_INBOX = 32 << 10  # a larger one would cost the ring too many stages, and takes its place at the end
LEAST_OVERLAPPED_TOKENS = 64
TAIL_BYTES = 1024  # of shared memory: the barriers and an epilogue's scratch


class BandedTiling(NamedTuple):
    tokens: int  # of a CTA: a power of two from 8 to 128
    splits: int  # CTAs along K, which form a cluster
    bands: int = 1  # of a CTA, with a warpgroup each
    teams: int = 2  # of such warpgroups. Each takes one of a stage's blocks.
    stages: int = 8  # at most


class BandedPlan(NamedTuple):
    n: gl.constexpr
    k: gl.constexpr
    parts: gl.constexpr
    block_bytes: gl.constexpr
    tokens: gl.constexpr
    splits: gl.constexpr
    bands: gl.constexpr
    teams: gl.constexpr
    stages: gl.constexpr
    overlaps: gl.constexpr  # a step is decoded while the one before it is multiplied
    evict_first: gl.constexpr  # no other CTA reads the same weights
    rider_bands: gl.constexpr  # of a second matrix, in plain blocks, whose product comes first
    rider_steps: gl.constexpr
    early_steps: gl.constexpr  # whose weights are requested while the previous kernel is still running
    prefetched_steps: gl.constexpr  # after those: brought into L2
    owned_pairs: gl.constexpr  # of tokens, whose sums one CTA of a cluster adds up
    weights_at: gl.constexpr  # in a stage, after x
    stage_bytes: gl.constexpr
    # Offsets in shared memory, which starts with the stages.
    inbox: gl.constexpr
    inbox_barrier: gl.constexpr
    barriers: gl.constexpr
    scratch: gl.constexpr
    shared_bytes: gl.constexpr


class BandedBuffers(NamedTuple):
    weights: Blocks
    out: torch.Tensor  # with an epilogue, a mailbox of BF16 pairs
    rider: Blocks
    rider_sums: torch.Tensor  # a mailbox of FP32, `[tokens, parts of K, the rider's width]`


class BandShare(NamedTuple):
    first_band: gl.tensor
    first_token: gl.tensor
    rank: gl.tensor  # in the cluster
    first_block: gl.tensor
    steps: gl.tensor


def plan_bands(
    tokens: int, n: int, parts: int, weights: Blocks, rider_bands: int, tiling: BandedTiling, prefetch: int
) -> BandedPlan:
    """About `prefetch` bytes of the weights are fetched before the previous kernel has finished."""
    blocks, block_bytes, bands = weights.words.shape[1], 4 * weights.words.shape[2], n * parts // BAND_HEIGHT.value
    steps = blocks // (tiling.teams * tiling.splits)
    rider_steps, owned_pairs = steps * rider_bands // bands, triton.cdiv(tiling.tokens // 2, tiling.splits)
    if owned_pairs > 4:
        owned_pairs = rounded_up(owned_pairs, 4)  # so that a warp sends each group of tokens to one CTA
    weights_at = tiling.teams * tiling.tokens * BLOCK_ROW_BYTES.value
    weights_bytes = tiling.bands * tiling.teams * (PLAIN_BLOCK_BYTES.value if rider_bands else block_bytes)
    stage_bytes = rounded_up(weights_at + weights_bytes, 1024)  # as the swizzle needs
    inbox_bytes = tiling.splits * tiling.teams * owned_pairs * tiling.bands * PAIR_BYTES.value // parts
    separate_bytes = inbox_bytes if inbox_bytes <= LARGEST_SEPARATE_INBOX else 0
    stages = min(tiling.stages, steps, (MOST_SHARED_BYTES - TAIL_BYTES - separate_bytes) // stage_bytes)
    inbox = stages * stage_bytes if separate_bytes else 0
    tail = max(stages * stage_bytes, inbox + inbox_bytes)
    fetched_steps = min(rider_steps + steps, triton.cdiv(prefetch * steps, bands * blocks * block_bytes))
    return BandedPlan(
        *(n, blocks * BLOCK_DEPTH.value, parts, block_bytes, *tiling._replace(stages=stages)),
        *(tiling.tokens >= LEAST_OVERLAPPED_TOKENS, tokens <= tiling.tokens, rider_bands, rider_steps),
        *(min(fetched_steps, stages), max(fetched_steps - max(stages, rider_steps), 0), owned_pairs),
        *(weights_at, stage_bytes, inbox, tail, tail + 16, tail + TAIL_BYTES // 2, tail + TAIL_BYTES),
    )


@gluon.jit
def band_share(plan: BandedPlan) -> BandShare:
    ROUND_STEPS: gl.constexpr = 2 if plan.overlaps else 1  # a split has whole rounds
    ROUNDS: gl.constexpr = plan.k // (BLOCK_DEPTH * plan.teams * ROUND_STEPS)
    cluster, rank = gl.program_id(0) // plan.splits, gl.program_id(0) % plan.splits
    first, end = [ROUNDS * edge // plan.splits * ROUND_STEPS for edge in (rank, rank + 1)]
    return BandShare(cluster * plan.bands, gl.program_id(1) * plan.tokens, rank, first * plan.teams, end - first)


@gluon.jit
def rider_share(plan: BandedPlan) -> BandShare:
    """Every CTA takes an equal piece of the rider. Its `rank` is its place along K."""
    GROUPS: gl.constexpr = plan.rider_bands // plan.bands
    group, rank = gl.program_id(0) % GROUPS, gl.program_id(0) // GROUPS
    first_block = rank * plan.rider_steps * plan.teams
    return BandShare(group * plan.bands, gl.program_id(1) * plan.tokens, rank, first_block, plan.rider_steps)


@gluon.constexpr_function
def rider_parts(k: int, rider_steps: int) -> int:
    """How many sums of each output the rider's mailbox has: one from every team along K."""
    return k // BLOCK_DEPTH.value // rider_steps if rider_steps else 0


@gluon.jit
def band_ring(plan: BandedPlan) -> PipelineState:
    return make_pipeline_state(shared_base() + plan.barriers, plan.stages)


@gluon.jit
def stage_of(pipe: PipelineState, plan: BandedPlan) -> gl.tensor:
    return shared_base() + pipe.stage * plan.stage_bytes
