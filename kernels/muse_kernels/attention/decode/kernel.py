"""Attention for two KV heads and one new token, in one launch.

Eight queries to a KV head are little arithmetic, so there are no producers and no barriers in the loop. Each warp
copies sixteen cache rows to a stage of its own, takes them into registers, and requests the next before it attends to
them with `mma.sync`. The warps' parts are merged within the CTA, and then across a request's CTAs.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.combine import combine_splits, plan_combining, prefetch_gating
from muse_kernels.attention.decode.loads import KeySource, key_source, load_page, request_rows
from muse_kernels.attention.decode.merge import merge_warps_and_post
from muse_kernels.attention.decode.plan import (
    CTA_BARRIER,
    STAGE_BYTES,
    STEP_KEYS,
    WARP_STAGES,
    DecodePlan,
    DecodeTiling,
    decode_combining_area,
)
from muse_kernels.attention.decode.step import attend_to_step, load_step
from muse_kernels.attention.decode.token import load_head, load_query_operands, prepare_head, put_new_token
from muse_kernels.attention.posting import join_request, prepare_to_post
from muse_kernels.attention.prefetch import is_small_table, prefetch_beside_qkv, prefetch_table
from muse_kernels.attention.problem import HEAD_DIM, AttentionRule, PagedCache
from muse_kernels.attention.running import nothing_attended
from muse_kernels.attention.splits import (
    KV_HEADS,
    Shares,
    SplitBuffers,
    SplitPlan,
    cta_request,
    has_share,
    share_by_length,
    split_buffers,
    split_of,
)
from muse_kernels.hopper.compile_time import compile_time, indices
from muse_kernels.hopper.copies import cp_async_wait
from muse_kernels.hopper.launch import grid_dependency_sync, launch_kernel, sm_count
from muse_kernels.hopper.memory import keep_shared, load_global, prefetch_l2, reserve_shared, shared_base
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    ballot,
    bar_sync,
    bfind,
    no_unroll,
    sync_warp,
    thread_index,
    warp_index,
)

RESTART_STEPS = 48


@gluon.jit
def _decode_mainloop(
    stage: gl.tensor,
    age: gl.tensor,
    page: gl.tensor,
    scale: gl.tensor,
    source: KeySource,
    buffers: SplitBuffers,
    plan: DecodePlan,
) -> Registers:
    """The warps take steps in turn. This warp's first step has been requested, and `page` is for its second."""
    STRIDE: gl.constexpr = gl.num_warps() * STEP_KEYS
    queries = [load_query_operands(kv_head) for kv_head in indices(KV_HEADS)]
    states = [nothing_attended(HEAD_DIM) for _ in indices(KV_HEADS)]
    while age < source.end_age:
        no_unroll()
        cp_async_wait(0)
        sync_warp()
        if age == 0:
            put_new_token(stage)
        step = load_step(stage)
        sync_warp()
        request_rows(stage, page, age + STRIDE, source, buffers, plan)
        page = load_page(age + 2 * STRIDE, source, plan)
        states = attend_to_step(states, step, queries, source.end_age - age, scale)
        age += STRIDE
    return states


@gluon.jit
def _attend_to_split(
    request: gl.tensor, shares: Shares, warp: gl.tensor, buffers: SplitBuffers, plan: DecodePlan
) -> None:
    if not plan.is_cache_ready:
        raw = load_head(request, buffers, plan)
    key_scale = load_global(buffers.cache.key_scale, True, (0,))[0]
    split = split_of(request, shares, buffers, plan.split)
    source = key_source(split, buffers, plan)
    stage = shared_base() + WARP_STAGES + warp * STAGE_BYTES
    age = (split.first_tile + warp) * STEP_KEYS
    pages = [load_page(age + i * gl.num_warps() * STEP_KEYS, source, plan) for i in indices(2)]
    sync_warp()  # or the assembler would leave each load until its page is needed
    request_rows(stage, pages[0], age, source, buffers, plan)
    if plan.is_cache_ready:
        prefetch_beside_qkv(request, buffers.cache, buffers.frequencies)
        grid_dependency_sync()
        raw = load_head(request, buffers, plan)
    prepare_head(raw, split, warp, buffers, plan)
    prefetch_gating(buffers, plan.split)
    prepare_to_post(split.slot, buffers, plan.split, gl.num_warps())
    bar_sync(CTA_BARRIER, 32 * gl.num_warps())
    scale = buffers.score_scale * as_float(key_scale)
    states = _decode_mainloop(stage, age, pages[1], scale, source, buffers, plan)
    merge_warps_and_post(states, split.slot, warp, buffers, plan.split)


@gluon.jit
def _decode_kernel(buffers: SplitBuffers, plan: DecodePlan) -> None:
    prefetch_l2(buffers.cache.lengths, thread_index() == 0)
    shared = reserve_shared(WARP_STAGES + gl.num_warps() * STAGE_BYTES + plan.combining.shared_bytes)
    warp = warp_index()
    join_request(decode_combining_area(), plan.split)
    if plan.prefetches_table:
        prefetch_table(buffers.cache.page_table, buffers.requests * buffers.most_pages)
    if not plan.is_cache_ready:
        grid_dependency_sync()
    if plan.split.splits:
        shares = Shares(0, 0, 0, 0)
        _attend_to_split(cta_request(plan.split), shares, warp, buffers, plan)
    else:
        shares = share_by_length(buffers, plan.split)
        pending = ballot(has_share(shares))
        while pending != 0:
            no_unroll()
            _attend_to_split(bfind(pending), shares, warp, buffers, plan)
            pending ^= 1 << bfind(pending)
            if pending != 0:  # the parts in the stages have been read
                bar_sync(CTA_BARRIER, 32 * gl.num_warps())
    if plan.is_cache_ready:  # for a CTA that had no keys
        grid_dependency_sync()
    combine_splits(shares, warp, decode_combining_area(), buffers, plan.split, plan.combining)
    keep_shared(shared)


def decode_attention(
    qkv: torch.Tensor, cache: PagedCache, rule: AttentionRule, tiling: DecodeTiling, is_cache_ready: bool = False
) -> torch.Tensor:
    ctas = len(qkv) * tiling.splitting.splits or sm_count(qkv.device)
    split = SplitPlan(
        q_len=1,
        window=rule.window,
        tile_keys=STEP_KEYS.value,
        new_keys=1,
        restart=RESTART_STEPS,
        **tiling.splitting._asdict(),
    )
    plan = DecodePlan(
        split=split,
        combining=plan_combining(len(qkv), split, ctas, tiling.warps),
        page=cache.k.shape[1],
        has_rope=rule.rope_theta != 0,
        prefetches_table=is_small_table(cache.page_table),
        is_cache_ready=is_cache_ready,
    )
    buffers = split_buffers(qkv, cache, rule, ctas)
    cluster = tiling.splitting.cluster
    options = {"cluster": cluster, "num_warps": tiling.warps, "maxnreg": 128}
    launch_kernel(_decode_kernel, (ctas // cluster,), buffers, compile_time(plan), **options)
    return buffers.out
