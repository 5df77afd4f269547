"""out = x @ W.T for up to 32 tokens.

The time is one read of the weights. A CTA owns a band of strips and its warps take turns along K.
Each warp copies just the bytes that it will use into a ring of its own, so it never waits for
another. Where few bands would read too much of x between them, CTAs split K as well. Each
then adds up a share of the band's outputs, in a fixed order.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import arrive_expecting, init_barrier, publish_to_async_units, wait_barrier
from muse_kernels.hopper.compile_time import compile_time, indices
from muse_kernels.hopper.copies import commit_copies, copy_granule, copy_to_shared, copy_word, wait_copies
from muse_kernels.hopper.launch import wait_for_inputs
from muse_kernels.hopper.memory import (
    MOST_SHARED_BYTES,
    collect_words,
    keep_shared,
    load_shared,
    post_words,
    prefetch_bytes,
    reserve_shared,
    shared_base,
    store_global,
    store_shared,
)
from muse_kernels.hopper.mma import add_product
from muse_kernels.hopper.numbers import pack_bf16
from muse_kernels.hopper.scratch import zeroed_scratch
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    as_word,
    hidden_from_compiler,
    keep_rolled,
    lane_index,
    sync_threads,
    sync_warp,
    thread_index,
    warp_index,
    zero_registers,
)
from muse_kernels.projections.blocks import BLOCK_DEPTH, ESCAPE_SLOTS, STRIP_ROWS, Blocks, decode_block, with_escapes

GRANULE_BYTES = gl.constexpr(512)  # one for each lane of a warp
SUMS_BARRIER = gl.constexpr(8)


class SkinnyTiling(NamedTuple):
    strips: int  # in a band, at most four
    warps: int
    stages: int
    splits: int = 1
    bulk: bool = False  # fetches whole blocks with the copy engine, which leaves the lanes free to fetch x


class SkinnyPlan(NamedTuple):
    n: gl.constexpr
    k: gl.constexpr
    parts: gl.constexpr
    granules: gl.constexpr  # of a block: 3 if it is packed
    groups: gl.constexpr  # of eight tokens
    strips: gl.constexpr
    warps: gl.constexpr
    stages: gl.constexpr
    splits: gl.constexpr
    bulk: gl.constexpr
    steps: gl.constexpr
    prefetched_blocks: gl.constexpr  # of each strip, while the previous kernel is still running
    # A warp's stage: its blocks, its tokens, its escapes and its barrier.
    tokens_at: gl.constexpr
    escapes_at: gl.constexpr
    barrier_at: gl.constexpr
    stage_bytes: gl.constexpr


@gluon.jit
def _prefetch_weights(weights: Blocks, plan: SkinnyPlan) -> None:
    """A thread for each strip."""
    strip, along_k = gl.program_id(0) * plan.strips + thread_index(), gl.program_id(1) * plan.steps * plan.warps
    first = weights.words + (strip * (plan.k // BLOCK_DEPTH) + along_k) * plan.granules * 128
    prefetch_bytes(first, plan.prefetched_blocks * plan.granules * GRANULE_BYTES, thread_index() < plan.strips)


@gluon.jit
def _request_step(
    step: gl.tensor,
    warp: gl.tensor,
    stage: gl.tensor,
    x: gl.tensor,
    tokens: gl.tensor,
    weights: Blocks,
    plan: SkinnyPlan,
) -> None:
    BLOCKS: gl.constexpr = plan.k // BLOCK_DEPTH
    lane, along_k = lane_index(), (gl.program_id(1) * plan.steps + step) * plan.warps + warp
    if step < plan.steps:
        channels = x + ((lane >> 2) * plan.k + along_k * BLOCK_DEPTH + (lane & 3) * 8)
        for i in gl.static_range(2 * plan.groups):
            target, is_token = stage + plan.tokens_at + i * GRANULE_BYTES + 16 * lane, i // 2 * 8 + (lane >> 2) < tokens
            copy_granule(target, channels + (i // 2 * 8 * plan.k + i % 2 * 32), is_token)
        block = gl.program_id(0) * plan.strips * BLOCKS + along_k
        if plan.bulk:
            BLOCK_BYTES: gl.constexpr = plan.granules * GRANULE_BYTES
            sync_warp()
            arrive_expecting(stage + plan.barrier_at, plan.strips * BLOCK_BYTES, lane == 0)
            for strip in gl.static_range(plan.strips):
                source = weights.words + (block + strip * BLOCKS) * (BLOCK_BYTES // 4)
                copy_to_shared(
                    stage + strip * BLOCK_BYTES, source, BLOCK_BYTES, stage + plan.barrier_at, lane == 0, True
                )
        else:
            words = weights.words + (block * plan.granules * 128 + 4 * lane)
            for i in gl.static_range(plan.strips * plan.granules):
                source = words + (i // plan.granules * BLOCKS * plan.granules + i % plan.granules) * 128
                copy_granule(stage + i * GRANULE_BYTES + 16 * lane, source, True)
        if plan.granules == 3:
            slot = weights.escapes + ((block + lane // ESCAPE_SLOTS * BLOCKS) * ESCAPE_SLOTS + lane % ESCAPE_SLOTS)
            copy_word(stage + plan.escapes_at + 4 * lane, slot, lane < plan.strips * ESCAPE_SLOTS)
    commit_copies()


@gluon.jit
def _add_step(sums: Registers, stage: gl.tensor, plan: SkinnyPlan) -> Registers:
    own = stage + 16 * lane_index()
    granules = [load_shared(own + i * GRANULE_BYTES, 4) for i in indices(plan.strips * plan.granules)]
    a = [
        [granules[s * plan.granules + i // 4][i % 4] for i in indices(4 * plan.granules)] for s in indices(plan.strips)
    ]
    b = [load_shared(own + plan.tokens_at + i * GRANULE_BYTES, 4) for i in indices(2 * plan.groups)]
    if plan.granules == 3:
        own_slot = load_shared(stage + plan.escapes_at + 4 * lane_index(), 1)[0]
        a = with_escapes([decode_block(words) for words in a], own_slot)
    for mma in gl.static_range(4):
        operands = [[words[4 * mma + i] for i in indices(4)] for words in a]
        pairs = [[b[2 * group + mma // 2][mma % 2 * 2 + i] for i in indices(2)] for group in indices(plan.groups)]
        sums = [
            add_product(
                sums[i], operands[i // plan.groups], pairs[i % plan.groups][0], pairs[i % plan.groups][1], "bf16"
            )
            for i in indices(len(sums))
        ]
    return sums


@gluon.jit
def _cta_sums(item: gl.tensor, plan: SkinnyPlan) -> Registers:
    """An item is one lane's share of one MMA's sums: two adjacent rows for two tokens."""
    sums = zero_registers(4)
    for warp in gl.static_range(plan.warps):
        words = load_shared(shared_base() + warp * plan.stages * plan.stage_bytes + 16 * item, 4)
        sums = [sums[i] + as_float(words[i]) for i in indices(4)]
    return sums


@gluon.jit
def _first_token(item: gl.tensor, plan: SkinnyPlan) -> gl.tensor:
    return (item >> 5) % plan.groups * 8 + (item & 3) * 2


@gluon.jit
def _slot(item: gl.tensor, split: gl.tensor, mailbox: gl.tensor, plan: SkinnyPlan) -> gl.tensor:
    return mailbox + 4 * ((gl.program_id(0) * plan.splits + split) * (plan.strips * plan.groups * 32) + item)


@gluon.jit
def _finish(
    item: gl.tensor, out: gl.tensor, mailbox: gl.tensor, tokens: gl.tensor, factor: gl.tensor, plan: SkinnyPlan
) -> None:
    token, sums = _first_token(item, plan), _cta_sums(item, plan)
    if plan.splits > 1:
        slots = [_slot(item, (gl.program_id(1) + 1 + i) % plan.splits, mailbox, plan) for i in indices(plan.splits - 1)]
        others = collect_words(slots, [token < tokens for _ in slots], [4 for _ in slots])
        for split in gl.static_range(plan.splits - 1):
            sums = [sums[i] + as_float(others[split][i]) for i in indices(4)]
    pair = (gl.program_id(0) * plan.strips + (item >> 5) // plan.groups) * 8 + (item >> 2 & 7)
    for i in gl.static_range(2):
        upper, lower = sums[i] * factor, sums[2 + i] * factor
        word = pack_bf16(upper, lower) if plan.parts == 1 else as_word(upper + lower)
        store_global(out + ((token + i) * plan.n + pair * (2 // plan.parts)), (word,), token + i < tokens)


@gluon.jit(do_not_specialize=["tokens"])
def _skinny_kernel(
    x: gl.tensor, tokens: gl.tensor, weights: Blocks, out: gl.tensor, mailbox: gl.tensor, plan: SkinnyPlan
) -> None:
    RING_BYTES: gl.constexpr = plan.stages * plan.stage_bytes
    shared = reserve_shared(plan.warps * RING_BYTES)
    if plan.prefetched_blocks > 0:
        _prefetch_weights(weights, plan)
    warp, stage = warp_index(), 0
    ring = shared_base() + warp * RING_BYTES
    if plan.bulk:
        init_barrier(ring + lane_index() * plan.stage_bytes + plan.barrier_at, 1, lane_index() < plan.stages)
        publish_to_async_units()
    wait_for_inputs()

    sums = [zero_registers(4) for _ in indices(plan.strips * plan.groups)]
    # The first turns only fill the ring. One loop for both keeps the code small, and it is fetched cold.
    for step in range(hidden_from_compiler(plan.steps + plan.stages)):
        keep_rolled()
        if step >= plan.stages:
            wait_copies(plan.stages - 1)
            if plan.bulk:
                wait_barrier(ring + stage + plan.barrier_at, (step // plan.stages + 1) & 1)
            sums = _add_step(sums, ring + stage, plan)
        _request_step(step, warp, ring + stage, x, tokens, weights, plan)
        stage = gl.where(stage == RING_BYTES - plan.stage_bytes, 0, stage + plan.stage_bytes)

    sync_warp()
    for i in gl.static_range(len(sums)):
        store_shared(ring + i * GRANULE_BYTES + 16 * lane_index(), [as_word(value) for value in sums[i]], True)
    sync_threads(SUMS_BARRIER, 32 * plan.warps)
    if plan.splits > 1:
        for item in range(thread_index(), 32 * len(sums), 32 * plan.warps):
            keep_rolled()
            is_posted = ((item >> 5) % plan.splits != gl.program_id(1)) & (_first_token(item, plan) < tokens)
            words = [as_word(value) for value in _cta_sums(item, plan)]
            post_words(_slot(item, gl.program_id(1), mailbox, plan), words, is_posted)
    for product in range((thread_index() >> 5) * plan.splits + gl.program_id(1), len(sums), plan.warps * plan.splits):
        keep_rolled()
        _finish(32 * product + lane_index(), out, mailbox, tokens, weights.factor, plan)
    keep_shared(shared)


def skinny_linear(
    x: torch.Tensor, weights: Blocks, n: int, parts: int, tiling: SkinnyTiling, prefetch: int = 0
) -> torch.Tensor:
    """About `prefetch` bytes of the weights are brought into L2 before the previous kernel has finished."""
    (tokens, k), granules, groups = x.shape, weights.words.shape[2], (len(x) + 7) // 8
    strips, blocks = n * parts // STRIP_ROWS.value, k // BLOCK_DEPTH.value // tiling.splits
    steps = blocks // tiling.warps
    tokens_at = tiling.strips * granules * GRANULE_BYTES.value
    escapes_at = tokens_at + 2 * groups * GRANULE_BYTES.value
    barrier_at = escapes_at + 128
    stage_bytes = barrier_at + 128
    stages = min(tiling.stages, steps, MOST_SHARED_BYTES // (tiling.warps * stage_bytes))  # plain blocks are larger
    plan = SkinnyPlan(
        *(n, k, parts, granules, groups, *tiling._replace(stages=stages), steps),
        min(blocks, prefetch // (strips * tiling.splits * granules * GRANULE_BYTES.value)),
        *(tokens_at, escapes_at, barrier_at, stage_bytes),
    )
    out = x.new_empty(tokens, n, dtype=torch.bfloat16 if parts == 1 else torch.float32)
    mailbox = zeroed_scratch(strips * tiling.splits * groups * 128, x.device)
    _skinny_kernel[strips // tiling.strips, tiling.splits](
        x, tokens, weights, out, mailbox, compile_time(plan), num_warps=tiling.warps, launch_pdl=True
    )
    return out
