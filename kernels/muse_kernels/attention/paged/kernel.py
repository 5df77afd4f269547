"""Attention for two KV heads and one or eight new tokens, in one launch of at most a CTA for each SM.

A CTA streams a split of one request's keys, whole cache rows at a time. Four warps load the tiles and
widen the values to FP16. Sixteen attend to them, with FP8 warpgroup products straight on the cached
keys. The new tokens are keys like any other, put into their tile from shared memory. Every CTA posts
its part to a mailbox and then merges a share of the heads.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.paged.consumer import attend_and_post
from muse_kernels.attention.paged.merge import finish_heads
from muse_kernels.attention.paged.plan import (
    KV_HEADS,
    KV_STAGES,
    LOAD_THREADS,
    MMA_THREADS,
    PAGED_SHARED_BYTES,
    PAIR_THREADS,
    Q_HEADS,
    STAGE_BARRIERS,
    TILE_KEYS,
    KVSplit,
    PagedBuffers,
    PagedPlan,
    PagedTiling,
    Shares,
    even_split,
    has_share,
    share_by_length,
    shared_split,
)
from muse_kernels.attention.paged.producer import load_split
from muse_kernels.attention.paged.tokens import load_new_token
from muse_kernels.attention.problem import HEAD_DIM, PART_WORDS, AttentionRule, PagedCache, rope_frequencies
from muse_kernels.attention.table import is_small_table, prefetch_table
from muse_kernels.hopper.barriers import init_pipeline
from muse_kernels.hopper.compile_time import compile_time
from muse_kernels.hopper.launch import LAUNCH_OPTIONS, grid_dependency_sync, sm_count
from muse_kernels.hopper.memory import keep_shared, prefetch_l2, reserve_shared, shared_base
from muse_kernels.hopper.scratch import zeroed_scratch
from muse_kernels.hopper.threads import ballot, bfind, no_unroll, thread_index

MOST_BALANCED_REQUESTS = 32  # one to a lane


@gluon.jit
def _take_split(split: KVSplit, buffers: PagedBuffers, plan: PagedPlan, IS_PRODUCER: gl.constexpr) -> None:
    if IS_PRODUCER:
        load_split(split, buffers, plan)
    else:
        attend_and_post(split, load_new_token(split.request, buffers, plan), buffers, plan)


@gluon.jit
def _take_splits(buffers: PagedBuffers, plan: PagedPlan, IS_PRODUCER: gl.constexpr) -> Shares:
    """The producers and the consumers each work out the same splits."""
    if plan.splits:
        shares = Shares(0, 0, 0, 0)
        if gl.program_id(0) < buffers.requests * plan.splits:
            _take_split(even_split(buffers, plan), buffers, plan, IS_PRODUCER)
    else:
        shares = share_by_length(buffers, plan)
        pending, number = ballot(has_share(shares)), 0
        while pending != 0:
            no_unroll()
            split = shared_split(bfind(pending), number, shares, plan)
            _take_split(split, buffers, plan, IS_PRODUCER)
            pending, number = pending ^ 1 << split.request, number + split.tiles
    return shares


@gluon.jit
def _consume_splits(buffers: PagedBuffers, plan: PagedPlan) -> None:
    grid_dependency_sync()
    finish_heads(_take_splits(buffers, plan, False), buffers, plan)


@gluon.jit
def _produce_splits(buffers: PagedBuffers, plan: PagedPlan) -> None:
    if not plan.is_cache_ready:
        grid_dependency_sync()
    _take_splits(buffers, plan, True)


@gluon.jit
def _paged_kernel(buffers: PagedBuffers, plan: PagedPlan) -> None:
    gl.static_assert(32 * gl.num_warps() == MMA_THREADS and MMA_THREADS == 2 * PAIR_THREADS)
    gl.static_assert(plan.q_len == 1 or plan.q_len == 8, "a token fills one warp's rows, and eight fill a warpgroup's")
    shared = reserve_shared(PAGED_SHARED_BYTES)
    prefetch_l2(buffers.cache.lengths, thread_index() == 0)  # while the producers start
    if plan.prefetches_table:
        prefetch_table(buffers.cache.page_table, buffers.requests * buffers.most_pages)
    init_pipeline(
        shared_base() + STAGE_BARRIERS, KV_STAGES, LOAD_THREADS // 32, PAIR_THREADS // 32, thread_index() == 32
    )
    gl.warp_specialize(
        [(_consume_splits, (buffers, plan)), (_produce_splits, (buffers, plan))], [LOAD_THREADS // 32], [64]
    )
    keep_shared(shared)


def _most_tiles(q_len: int, cache: PagedCache, rule: AttentionRule) -> int:
    most_keys = rule.window + q_len - 1 if rule.window else cache.page_table.shape[1] * cache.k.shape[1]
    return triton.cdiv(most_keys, TILE_KEYS.value)


def paged_tiling(qkv: torch.Tensor, cache: PagedCache, rule: AttentionRule) -> PagedTiling | None:
    """As measured on an H200. None for a shape that this kernel does not serve."""
    (requests, q_len, _), sms = qkv.shape, sm_count(qkv.device)
    if cache.k.shape[2] != KV_HEADS.value or q_len not in (1, 8) or requests > sms:
        return None
    if not rule.window and 1 < requests <= MOST_BALANCED_REQUESTS:
        return PagedTiling(0, spread=1, loads=5) if requests >= 16 else PagedTiling(0, spread=4, loads=4)
    # A CTA takes a single tile where that leaves half the GPU free to merge, and otherwise one for each pair.
    tiles = _most_tiles(q_len, cache, rule)
    splits = tiles if requests * tiles <= sms // 2 else min(sms // requests, triton.cdiv(tiles, 2))
    spread = 1 if splits <= 8 else 4 if splits <= 36 else 64
    return PagedTiling(splits, spread, loads=triton.cdiv(splits, spread))


def paged_attention(
    qkv: torch.Tensor, cache: PagedCache, rule: AttentionRule, tiling: PagedTiling, is_cache_ready: bool = False
) -> torch.Tensor:
    (requests, q_len, _), sms = qkv.shape, sm_count(qkv.device)
    heads = (sms + MOST_BALANCED_REQUESTS) * q_len * Q_HEADS.value
    mailbox = zeroed_scratch(heads * (PART_WORDS.value + 1), qkv.device)
    out = qkv.new_empty(requests, q_len, Q_HEADS.value * HEAD_DIM.value)
    buffers = PagedBuffers(
        qkv=qkv,
        cache=cache,
        frequencies=rope_frequencies(rule.rope_theta, HEAD_DIM.value, qkv.device),
        parts=mailbox,
        lse=mailbox[heads * PART_WORDS.value :],
        out=out,
        score_scale=rule.scale_in_bits,
        requests=requests,
        most_pages=cache.page_table.shape[1],
    )
    plan = PagedPlan(
        q_len=q_len,
        page=cache.k.shape[1],
        window=rule.window,
        has_rope=rule.rope_theta != 0,
        prefetches_table=is_small_table(cache.page_table),
        is_cache_ready=is_cache_ready,
        **tiling._asdict(),
    )
    ctas = min(sms, requests * (tiling.splits + q_len * Q_HEADS.value)) if tiling.splits else sms
    _paged_kernel[(ctas,)](buffers, compile_time(plan), num_warps=16, **LAUNCH_OPTIONS)
    return out
