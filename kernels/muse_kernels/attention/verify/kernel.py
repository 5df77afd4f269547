"""Attention for two KV heads and eight draft tokens, in one launch of at most a CTA for each SM.

A CTA streams a split of one request's keys, whole cache rows at a time. Four warps load the tiles and
widen the values to FP16. Sixteen attend to them, with FP8 warpgroup products straight on the cached
keys. The drafts are keys like any other, put into their tile from shared memory. Every CTA posts
its part and then combines a share of the heads.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.combine import combine_splits, plan_combining
from muse_kernels.attention.posting import join_request, leave_request
from muse_kernels.attention.prefetch import is_small_table, prefetch_beside_qkv, prefetch_table
from muse_kernels.attention.problem import AttentionRule, PagedCache
from muse_kernels.attention.splits import (
    Q_HEADS,
    Shares,
    SplitBuffers,
    SplitPlan,
    Splitting,
    cta_request,
    has_share,
    share_by_length,
    split_buffers,
    split_of,
)
from muse_kernels.attention.verify.consumer import attend_and_post
from muse_kernels.attention.verify.plan import (
    DRAFTS,
    KV_STAGES,
    LOAD_THREADS,
    MMA_THREADS,
    PAIR_THREADS,
    STAGE_BARRIERS,
    TILE_KEYS,
    VERIFY_COMBINE_AT,
    VerifyPlan,
)
from muse_kernels.attention.verify.producer import load_split
from muse_kernels.attention.verify.tokens import load_new_token
from muse_kernels.hopper.barriers import init_pipeline
from muse_kernels.hopper.compile_time import compile_time
from muse_kernels.hopper.launch import grid_dependency_sync, launch_kernel, sm_count
from muse_kernels.hopper.memory import keep_shared, prefetch_l2, reserve_shared, shared_base
from muse_kernels.hopper.threads import ballot, bfind, no_unroll, thread_index, warp_index

RESTART_TILES = 8


@gluon.jit
def _take_split(
    request: gl.tensor,
    number: gl.tensor,
    shares: Shares,
    buffers: SplitBuffers,
    plan: VerifyPlan,
    IS_PRODUCER: gl.constexpr,
) -> gl.tensor:
    """`number` counts the tiles that the CTA has taken so far. Returns that count with this split's tiles added."""
    if not IS_PRODUCER:
        raw = load_new_token(request, buffers, plan)
    split = split_of(request, shares, buffers, plan.split)
    if IS_PRODUCER:
        load_split(split, number, buffers, plan)
    else:
        attend_and_post(split, number, raw, warp_index(), buffers, plan)
    return number + split.tiles


@gluon.jit
def _take_splits(buffers: SplitBuffers, plan: VerifyPlan, IS_PRODUCER: gl.constexpr) -> Shares:
    """The producers and the consumers each work out the same splits."""
    number = gl.to_tensor(0)
    if plan.split.splits:
        shares = Shares(0, 0, 0, 0)
        if cta_request(plan.split) < buffers.requests:
            _take_split(cta_request(plan.split), number, shares, buffers, plan, IS_PRODUCER)
    else:
        shares = share_by_length(buffers, plan.split)
        pending = ballot(has_share(shares))
        while pending != 0:
            no_unroll()
            number = _take_split(bfind(pending), number, shares, buffers, plan, IS_PRODUCER)
            pending ^= 1 << bfind(pending)
    return shares


@gluon.jit
def _consume_splits(buffers: SplitBuffers, plan: VerifyPlan) -> None:
    join_request(shared_base() + VERIFY_COMBINE_AT, plan.split)
    grid_dependency_sync()
    shares = _take_splits(buffers, plan, False)
    combine_splits(shares, warp_index(), shared_base() + VERIFY_COMBINE_AT, buffers, plan.split, plan.combining)


@gluon.jit
def _produce_splits(buffers: SplitBuffers, plan: VerifyPlan) -> None:
    join_request(shared_base() + VERIFY_COMBINE_AT, plan.split)
    if not plan.is_cache_ready:
        grid_dependency_sync()
    _take_splits(buffers, plan, True)
    leave_request(plan.split)


@gluon.jit
def _verify_kernel(buffers: SplitBuffers, plan: VerifyPlan) -> None:
    gl.static_assert(32 * gl.num_warps() == MMA_THREADS and MMA_THREADS == 2 * PAIR_THREADS)
    shared = reserve_shared(VERIFY_COMBINE_AT + plan.combining.shared_bytes)
    prefetch_l2(buffers.cache.lengths, thread_index() == 0)  # while the producers start
    if plan.is_cache_ready:
        prefetch_beside_qkv(gl.program_id(0) % buffers.requests * DRAFTS, buffers.cache, buffers.frequencies)
    if plan.prefetches_table:
        prefetch_table(buffers.cache.page_table, buffers.requests * buffers.most_pages)
    init_pipeline(
        shared_base() + STAGE_BARRIERS, KV_STAGES, LOAD_THREADS // 32, PAIR_THREADS // 32, thread_index() == 32
    )
    gl.warp_specialize(
        [(_consume_splits, (buffers, plan)), (_produce_splits, (buffers, plan))], [LOAD_THREADS // 32], [64]
    )
    keep_shared(shared)


def verify_attention(
    qkv: torch.Tensor, cache: PagedCache, rule: AttentionRule, splitting: Splitting, is_cache_ready: bool = False
) -> torch.Tensor:
    requests = len(qkv)
    sms = sm_count(qkv.device)
    rows = len(qkv) * DRAFTS.value * Q_HEADS.value
    cluster = splitting.cluster
    # With a mailbox, CTAs that have no keys help to combine.
    helpers = 0 if splitting.is_cluster else rows
    ctas = min(sms, requests * splitting.splits + helpers) if splitting.splits else sms
    warps = MMA_THREADS.value // 32
    tile = TILE_KEYS.value
    split = SplitPlan(
        q_len=DRAFTS.value,
        window=rule.window,
        tile_keys=tile,
        new_keys=tile,
        restart=RESTART_TILES,
        **splitting._asdict(),
    )
    plan = VerifyPlan(
        split=split,
        combining=plan_combining(requests, split, ctas, warps),
        page=cache.k.shape[1],
        has_rope=rule.rope_theta != 0,
        prefetches_table=is_small_table(cache.page_table),
        is_cache_ready=is_cache_ready,
    )
    buffers = split_buffers(qkv, cache, rule, sms)
    launch_kernel(_verify_kernel, (ctas // cluster,), buffers, compile_time(plan), cluster=cluster, num_warps=warps)
    return buffers.out
