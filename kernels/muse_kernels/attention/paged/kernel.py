"""Attention for two KV heads and one or eight new tokens, in one launch of at most a CTA for each SM.

A CTA streams a run of one request's keys, whole cache rows at a time. Scores come from FP8
warpgroup products straight on the cached bytes, and values are widened to FP16. The new tokens
are keys like any other, put into their tile from registers. Every CTA posts its part to a
mailbox and then merges a share of the heads.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.paged.merge import finish_heads
from muse_kernels.attention.paged.plan import (
    CTA_BARRIER,
    CTA_THREADS,
    KV_HEADS,
    PAGED_SHARED_BYTES,
    Q_HEADS,
    TILE_KEYS,
    PagedBuffers,
    PagedPlan,
    PagedTiling,
    even_run,
    has_share,
    share_by_length,
    shared_run,
)
from muse_kernels.attention.paged.runs import attend_and_post
from muse_kernels.attention.paged.tokens import load_new_token
from muse_kernels.attention.problem import HEAD_DIM, LOG2_E, PART_WORDS, AttentionRule, PagedCache, rope_frequencies
from muse_kernels.hopper.compile_time import compile_time
from muse_kernels.hopper.launch import sm_count, wait_for_inputs
from muse_kernels.hopper.memory import keep_shared, reserve_shared
from muse_kernels.hopper.scratch import zeroed_scratch
from muse_kernels.hopper.threads import ballot, highest_bit, keep_rolled, sync_threads

MOST_BALANCED_REQUESTS = 32  # one to a lane
ANY_NUMBER = 2**30
SHORT_RUN_TILES = 5


@gluon.jit(do_not_specialize=["requests", "most_pages"])
def _paged_kernel(buffers: PagedBuffers, requests: gl.tensor, most_pages: gl.tensor, plan: PagedPlan) -> None:
    shared = reserve_shared(PAGED_SHARED_BYTES)
    wait_for_inputs()
    if plan.splits:
        shares = 0
        if gl.program_id(0) < requests * plan.splits:
            run = even_run(buffers, plan)
            attend_and_post(run, load_new_token(run.request, buffers, plan), most_pages, buffers, plan)
    else:
        shares = share_by_length(requests, buffers, plan)
        pending = ballot(has_share(shares))
        while pending != 0:
            keep_rolled()
            run = shared_run(highest_bit(pending), shares, plan)
            attend_and_post(run, load_new_token(run.request, buffers, plan), most_pages, buffers, plan)
            pending ^= 1 << run.request
            sync_threads(CTA_BARRIER, CTA_THREADS)
    finish_heads(requests, shares, buffers, plan)
    keep_shared(shared)


def _most_tiles(q_len: int, cache: PagedCache, rule: AttentionRule) -> int:
    most_keys = rule.window + q_len - 1 if rule.window else cache.page_table.shape[1] * cache.k.shape[1]
    return -(-most_keys // TILE_KEYS.value)


def paged_tiling(qkv: torch.Tensor, cache: PagedCache, rule: AttentionRule) -> PagedTiling | None:
    """As measured on an H200. None for a shape that this kernel does not serve."""
    (requests, q_len, _), sms = qkv.shape, sm_count(qkv.device)
    if cache.k.shape[2] != KV_HEADS.value or q_len not in (1, 8) or requests > sms:
        return None
    if not rule.window and 1 < requests <= MOST_BALANCED_REQUESTS:
        return PagedTiling(0, spread=1, loads=5) if requests >= 16 else PagedTiling(0, spread=4, loads=4)
    # A CTA takes a single tile where that leaves half the GPU free to merge, and otherwise one for each team.
    tiles = _most_tiles(q_len, cache, rule)
    splits = tiles if requests * tiles <= sms // 2 else min(sms // requests, -(-tiles // 2))
    spread = 1 if splits <= 8 else 4 if splits <= 36 else 64
    return PagedTiling(splits, spread, loads=-(-splits // spread), ahead=1 if rule.window else 2)


def paged_attention(qkv: torch.Tensor, cache: PagedCache, rule: AttentionRule, tiling: PagedTiling) -> torch.Tensor:
    (requests, q_len, _), sms = qkv.shape, sm_count(qkv.device)
    heads = (sms + MOST_BALANCED_REQUESTS) * q_len * Q_HEADS.value
    mailbox = zeroed_scratch(heads * (PART_WORDS.value + 1), qkv.device)
    out = qkv.new_empty(requests, q_len, Q_HEADS.value * HEAD_DIM.value)
    frequencies, log_sums = rope_frequencies(rule.rope_theta, qkv.device), mailbox[heads * PART_WORDS.value :]
    buffers = PagedBuffers(qkv, cache, frequencies, mailbox, log_sums, out, rule.score_scale * LOG2_E)
    most_tiles = -(-_most_tiles(q_len, cache, rule) // tiling.splits) if tiling.splits and rule.window else ANY_NUMBER
    tiling = tiling._replace(ahead=min(tiling.ahead, -(-most_tiles // 2)))
    takes_turns = q_len > 1 and most_tiles > SHORT_RUN_TILES
    plan = PagedPlan(q_len, cache.k.shape[1], rule.window, rule.rope_theta != 0, most_tiles, takes_turns, *tiling)
    ctas = min(sms, requests * (tiling.splits + q_len * Q_HEADS.value)) if tiling.splits else sms
    _paged_kernel[(ctas,)](
        buffers, requests, cache.page_table.shape[1], compile_time(plan), num_warps=16, launch_pdl=True
    )
    return out
