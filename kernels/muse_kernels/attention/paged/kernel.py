"""Attention for two KV heads and one or eight new tokens, in one launch of at most a CTA for each SM.

A CTA streams a run of one request's keys, whole cache rows at a time. Four warps load the tiles and
widen the values to FP16. Sixteen attend to them, with FP8 warpgroup products straight on the cached
keys. The new tokens are keys like any other, put into their tile from shared memory. Every CTA posts
its part to a mailbox and then merges a share of the heads.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.paged.merge import finish_heads
from muse_kernels.attention.paged.plan import (
    KV_HEADS,
    LOADERS,
    PAGED_SHARED_BYTES,
    Q_HEADS,
    SLOT_BARRIERS,
    SLOTS,
    TEAM_THREADS,
    TILE_KEYS,
    PagedBuffers,
    PagedPlan,
    PagedTiling,
    Run,
    Shares,
    even_run,
    has_share,
    share_by_length,
    shared_run,
)
from muse_kernels.attention.paged.runs import attend_and_post
from muse_kernels.attention.paged.tiles import load_run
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
def _take_run(run: Run, buffers: PagedBuffers, plan: PagedPlan, LOADS: gl.constexpr) -> None:
    if LOADS:
        load_run(run, buffers, plan)
    else:
        attend_and_post(run, load_new_token(run.request, buffers, plan), buffers, plan)


@gluon.jit
def _take_runs(buffers: PagedBuffers, plan: PagedPlan, LOADS: gl.constexpr) -> Shares:
    """The loaders and the teams each work out the same runs."""
    if plan.splits:
        shares = Shares(0, 0, 0, 0)
        if gl.program_id(0) < buffers.requests * plan.splits:
            _take_run(even_run(buffers, plan), buffers, plan, LOADS)
    else:
        shares = share_by_length(buffers, plan)
        pending, number = ballot(has_share(shares)), 0
        while pending != 0:
            no_unroll()
            run = shared_run(bfind(pending), number, shares, plan)
            _take_run(run, buffers, plan, LOADS)
            pending, number = pending ^ 1 << run.request, number + run.tiles
    return shares


@gluon.jit
def _attend(buffers: PagedBuffers, plan: PagedPlan) -> None:
    grid_dependency_sync()
    finish_heads(_take_runs(buffers, plan, False), buffers, plan)


@gluon.jit
def _load(buffers: PagedBuffers, plan: PagedPlan) -> None:
    if not plan.is_cache_ready:
        grid_dependency_sync()
    _take_runs(buffers, plan, True)


@gluon.jit
def _paged_kernel(buffers: PagedBuffers, plan: PagedPlan) -> None:
    shared = reserve_shared(PAGED_SHARED_BYTES)
    prefetch_l2(buffers.cache.lengths, thread_index() == 0)  # while the loaders start
    if plan.prefetches_table:
        prefetch_table(buffers.cache.page_table, buffers.requests * buffers.most_pages)
    init_pipeline(shared_base() + SLOT_BARRIERS, SLOTS, LOADERS // 32, TEAM_THREADS // 32, thread_index() == 32)
    gl.warp_specialize([(_attend, (buffers, plan)), (_load, (buffers, plan))], [LOADERS // 32], [64])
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
    # A CTA takes a single tile where that leaves half the GPU free to merge, and otherwise one for each team.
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
    frequencies, log_sums = (
        rope_frequencies(rule.rope_theta, HEAD_DIM.value, qkv.device),
        mailbox[heads * PART_WORDS.value :],
    )
    buffers = PagedBuffers(
        qkv, cache, frequencies, mailbox, log_sums, out, rule.scale_in_bits, requests, cache.page_table.shape[1]
    )
    options = rule.rope_theta != 0, is_small_table(cache.page_table), is_cache_ready
    plan = PagedPlan(q_len, cache.k.shape[1], rule.window, *options, *tiling)
    ctas = min(sms, requests * (tiling.splits + q_len * Q_HEADS.value)) if tiling.splits else sms
    _paged_kernel[(ctas,)](buffers, compile_time(plan), num_warps=16, **LAUNCH_OPTIONS)
    return out
