"""What the skinny kernel knows at compile time, its buffers, and each CTA's share of the product."""

from typing import NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import BARRIER_BYTES, PipelineState, make_pipeline_state
from muse_kernels.hopper.compile_time import rounded_up
from muse_kernels.hopper.memory import MOST_SHARED_BYTES, shared_base
from muse_kernels.hopper.shared_layout import SharedLayout
from muse_kernels.hopper.wgmma import SWIZZLE_PERIOD
from muse_kernels.projections.blocks import BLOCK_K, BLOCK_N, PLAIN_BLOCK_BYTES, Blocks

BLOCK_ROW_BYTES = gl.constexpr(2 * BLOCK_K)  # of x
PAIR_BYTES = gl.constexpr(512)  # an N tile's FP32 sums for two tokens
START_BARRIER, MAINLOOP_BARRIER, PARTIALS_BARRIER = gl.constexpr(8), gl.constexpr(9), gl.constexpr(10)
REQUESTED_BARRIER = gl.constexpr(12)  # The producer has requested its last stage.
LARGEST_SEPARATE_INBOX = 32 << 10
LEAST_STAGES = 5  # With four, a product of 128 tokens is a tenth slower.
LEAST_FOLDED_TOKENS = 32  # Sending this many sums takes longer than first adding up the two K slices' within the CTA.
MOST_EARLY_LOAD_TOKENS = 32  # The sums of this many leave registers for an epilogue's weights.
BARRIERS_BYTES, EPILOGUE_BYTES = 256, 1792  # of shared memory
RING_ROOM = MOST_SHARED_BYTES - BARRIERS_BYTES - EPILOGUE_BYTES


class SkinnyTiling(NamedTuple):
    tokens: int  # in a CTA: a multiple of 8, up to 128
    splits: int  # CTAs along K, which form a cluster
    n_tiles: int = 1  # in a CTA
    k_slices: int = 2  # consumer warpgroups for each N tile, which take a stage's blocks of K in turn
    stages: int = 8  # at most
    overlaps: bool = False  # a step is decoded while the one before it is multiplied
    in_flight: int = 0  # if set, the weights run ahead of x, and this many stages of them are on their way at once
    any_shape: bool = False  # n and k are arguments and not constants, so that one kernel serves many matrices

    @property
    def round_steps(self) -> int:
        """A CTA's steps are a multiple of this."""
        return 2 if self.overlaps else 1


class SkinnyPlan(NamedTuple):
    n: gl.constexpr  # With `any_shape`, n and k are run-time integers.
    k: gl.constexpr
    any_shape: gl.constexpr
    has_ragged_n: gl.constexpr  # the last CTAs may reach past it
    has_ragged_k: gl.constexpr  # the last steps reach past it, where x is zero and the weights are the last again
    parts: gl.constexpr
    block_bytes: gl.constexpr
    tokens: gl.constexpr
    box_tokens: gl.constexpr  # in one copy of x: a power of two
    splits: gl.constexpr
    n_tiles: gl.constexpr
    k_slices: gl.constexpr
    stages: gl.constexpr
    overlaps: gl.constexpr
    in_flight: gl.constexpr
    prefetches: gl.constexpr
    loads_early: gl.constexpr  # an epilogue's weights are loaded before the mainloop
    evict_first: gl.constexpr  # no other CTA reads the same weights
    router_n_tiles: gl.constexpr  # The router is a second matrix, in plain blocks, whose product comes first.
    router_steps: gl.constexpr
    early_steps: gl.constexpr  # These steps' weights are requested before any of x.
    prefetched_steps: gl.constexpr  # The weights of this many further steps are brought into L2.
    owned_pairs: gl.constexpr  # Each CTA of a cluster adds up the sums of this many pairs of tokens.
    cta_parts: gl.constexpr  # It sends this many sums of each: one from every K slice, or their total.
    weights_at: gl.constexpr  # in a stage, after x
    stage_bytes: gl.constexpr
    # Offsets in shared memory, which starts with the stages.
    fold: gl.constexpr  # where the K slices swap sums, in the idle ring
    inbox: gl.constexpr
    inbox_barrier: gl.constexpr
    barriers: gl.constexpr
    scratch: gl.constexpr
    shared_bytes: gl.constexpr  # without the scratch, which only an epilogue needs


class SkinnyBuffers(NamedTuple):
    weights: Blocks
    out: torch.Tensor  # with an epilogue, a mailbox of BF16 pairs
    router: Blocks
    router_partials: torch.Tensor  # a mailbox of FP32, `[tokens, parts of K, the fused router's width]`
    bias: torch.Tensor | None = None  # laid out as a row of the output


class CtaShare(NamedTuple):
    first_n_tile: gl.tensor
    first_token: gl.tensor
    rank: gl.tensor  # in the cluster
    first_block: gl.tensor
    steps: gl.tensor


def _owned_pairs_for(tiling: SkinnyTiling) -> int:
    pairs = triton.cdiv(tiling.tokens // 2, tiling.splits)
    return rounded_up(pairs, 4) if pairs > 4 else pairs  # so that a warp sends each group of tokens to one CTA


def _cta_parts_for(tiling: SkinnyTiling) -> int:
    """Two K slices fold their sums into one if they can take half of the groups of tokens each."""
    has_two_halves = tiling.k_slices == 2 and tiling.tokens % 16 == 0
    return 1 if has_two_halves and tiling.splits > 1 and tiling.tokens >= LEAST_FOLDED_TOKENS else tiling.k_slices


def _has_room_beside_ring(inbox_bytes: int, stage_bytes: int, tiling: SkinnyTiling) -> bool:
    """An inbox that would cost the ring too many stages takes the ring's place at the end."""
    needed_stages = min(LEAST_STAGES, tiling.stages, RING_ROOM // stage_bytes)
    return inbox_bytes <= min(LARGEST_SEPARATE_INBOX, RING_ROOM - needed_stages * stage_bytes)


def plan_skinny(
    tokens: int, n: int, parts: int, weights: Blocks, router_n_tiles: int, tiling: SkinnyTiling, prefetch: int
) -> SkinnyPlan:
    """About `prefetch` bytes of the weights are fetched before the previous kernel has finished."""
    _, blocks, block_words = weights.words.shape
    block_bytes = 4 * block_words
    n_tiles = triton.cdiv(n * parts, BLOCK_N.value)
    rounds = triton.cdiv(blocks, tiling.round_steps * tiling.k_slices)
    steps = tiling.round_steps * (rounds // tiling.splits)  # some CTAs may take a round more
    assert steps, "the mainloop assumes that every CTA has a step"
    router_steps = steps * router_n_tiles // n_tiles
    owned_pairs = _owned_pairs_for(tiling)
    has_ragged_k = blocks % (tiling.round_steps * tiling.k_slices) != 0
    whole_steps = steps - tiling.round_steps * has_ragged_k  # these lie within the matrix for every CTA
    fetched_steps = min(router_steps + whole_steps, triton.cdiv(prefetch * steps, n_tiles * blocks * block_bytes))

    x_bytes = tiling.k_slices * tiling.tokens * BLOCK_ROW_BYTES.value
    weights_bytes = tiling.n_tiles * tiling.k_slices * (PLAIN_BLOCK_BYTES.value if router_n_tiles else block_bytes)
    stage = SharedLayout(x=x_bytes, weights=weights_bytes)
    stage_bytes = rounded_up(stage.size, SWIZZLE_PERIOD.value)
    cta_parts = _cta_parts_for(tiling)
    pair_bytes = tiling.n_tiles * PAIR_BYTES.value // parts
    fold_bytes = tiling.tokens // 2 * pair_bytes if cta_parts < tiling.k_slices else 0
    inbox_bytes = tiling.splits * cta_parts * owned_pairs * pair_bytes
    separate_bytes = inbox_bytes if _has_room_beside_ring(inbox_bytes, stage_bytes, tiling) else 0
    stages = min(tiling.stages, (RING_ROOM - separate_bytes) // stage_bytes)
    stages = stages if tiling.any_shape else min(stages, steps)
    smem = SharedLayout(
        ring=max(stages * stage_bytes, inbox_bytes - separate_bytes + fold_bytes),
        separate_inbox=separate_bytes,
        inbox_barrier=2 * BARRIER_BYTES,
        barriers=BARRIERS_BYTES - 2 * BARRIER_BYTES,
    )
    return SkinnyPlan(
        n=n,
        k=blocks * BLOCK_K.value,
        has_ragged_n=tiling.any_shape or n * parts % (tiling.n_tiles * BLOCK_N.value) != 0,
        has_ragged_k=has_ragged_k,
        parts=parts,
        block_bytes=block_bytes,
        **tiling._replace(stages=stages, in_flight=min(tiling.in_flight, stages))._asdict(),
        box_tokens=tiling.tokens & -tiling.tokens,
        prefetches=prefetch > 0,
        loads_early=tiling.tokens <= MOST_EARLY_LOAD_TOKENS,
        evict_first=tokens <= tiling.tokens,
        router_n_tiles=router_n_tiles,
        router_steps=router_steps,
        early_steps=min(max(fetched_steps, 1), stages),
        prefetched_steps=max(fetched_steps - max(stages, router_steps), 0),
        owned_pairs=owned_pairs,
        cta_parts=cta_parts,
        weights_at=stage["weights"],
        stage_bytes=stage_bytes,
        fold=inbox_bytes - separate_bytes,
        inbox=smem["separate_inbox" if separate_bytes else "ring"],
        inbox_barrier=smem["inbox_barrier"],
        barriers=smem["barriers"],
        scratch=smem.size,
        shared_bytes=smem.size,
    )


@gluon.jit
def cta_share(plan: SkinnyPlan) -> CtaShare:
    ROUND_STEPS: gl.constexpr = 2 if plan.overlaps else 1  # a split has whole rounds
    ROUND_K: gl.constexpr = BLOCK_K * plan.k_slices * ROUND_STEPS
    rounds = (plan.k + ROUND_K - 1) // ROUND_K
    cluster = gl.program_id(0) // plan.splits
    rank = gl.program_id(0) % plan.splits
    first, end = [rounds * edge // plan.splits * ROUND_STEPS for edge in (rank, rank + 1)]
    return CtaShare(cluster * plan.n_tiles, gl.program_id(1) * plan.tokens, rank, first * plan.k_slices, end - first)


@gluon.jit
def router_share(plan: SkinnyPlan) -> CtaShare:
    """Every CTA takes an equal piece of the fused router. Its `rank` is its place along K."""
    GROUPS: gl.constexpr = plan.router_n_tiles // plan.n_tiles
    group, rank = gl.program_id(0) % GROUPS, gl.program_id(0) // GROUPS
    first_block = rank * plan.router_steps * plan.k_slices
    return CtaShare(group * plan.n_tiles, gl.program_id(1) * plan.tokens, rank, first_block, plan.router_steps)


@gluon.constexpr_function
def router_parts(k: int, router_steps: int) -> int:
    """Counts each output's sums in the fused router's mailbox: one from every K slice of every CTA along K."""
    return k // BLOCK_K.value // router_steps if router_steps else 0


@gluon.jit
def skinny_pipeline(plan: SkinnyPlan) -> PipelineState:
    gl.static_assert(plan.barriers + 2 * BARRIER_BYTES * plan.stages <= plan.scratch, "the ring's barriers must fit")
    return make_pipeline_state(shared_base() + plan.barriers, plan.stages)


@gluon.jit
def x_barrier(stage: gl.tensor, plan: SkinnyPlan) -> gl.tensor:
    """Where the weights run ahead, a stage's full barrier is theirs alone, and this one is x's."""
    gl.static_assert(plan.barriers + 3 * BARRIER_BYTES * plan.stages <= plan.scratch, "x's barriers must fit")
    return shared_base() + plan.barriers + (2 * plan.stages + stage) * BARRIER_BYTES


@gluon.jit
def stage_address(pipe: PipelineState, plan: SkinnyPlan) -> gl.tensor:
    gl.static_assert(plan.stage_bytes % SWIZZLE_PERIOD == 0, "a stage starts with x, which is swizzled")
    return shared_base() + pipe.stage * plan.stage_bytes
