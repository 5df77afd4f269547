"""Ordinary attention in one launch.

A CTA has one block of queries. In a short window it takes a whole request. Otherwise the CTAs fill the GPU once, and
take equal shares of all the keys, whatever the lengths. Neighbours read the same cache rows.

There are no producers. A CTA's teams of warps take steps in turn, and each copies its keys and values to stages of its
own. Their sums are merged within the CTA, and then across a request's CTAs.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.gqa.loads import load_entry, request_step, stage_of, team_of
from muse_kernels.attention.gqa.narrow import narrow_step, start_narrow, store_narrow
from muse_kernels.attention.gqa.new_tokens import is_query, prepare_new_tokens
from muse_kernels.attention.gqa.parts import finish_shared_request, open_slots, post_part
from muse_kernels.attention.gqa.plain import plain_gqa
from muse_kernels.attention.gqa.plan import (
    GQA_BARRIER,
    WARP_KEYS,
    Block,
    GqaBuffers,
    GqaPlan,
    Request,
    Segment,
    cache_rows_of,
    plan_gqa,
)
from muse_kernels.attention.gqa.problem import GqaInputs, GqaRule, GqaWeights, Ragged
from muse_kernels.attention.gqa.shares import counted_steps, find_share, part_of, whole_request
from muse_kernels.attention.gqa.sums import cta_sums, output_scale, row_and_channels, store_output
from muse_kernels.attention.gqa.wide import start_wide, store_wide, wide_step
from muse_kernels.attention.heuristics import gqa_tiling, with_whole_heads
from muse_kernels.attention.prefetch import SMALL_TABLE_BYTES, prefetch_table
from muse_kernels.attention.problem import PagedCache
from muse_kernels.hopper.barriers import fence_proxy_async
from muse_kernels.hopper.compile_time import compile_time, indices
from muse_kernels.hopper.copies import cp_async_wait
from muse_kernels.hopper.launch import INTERPRETED, grid_dependency_sync, launch_kernel
from muse_kernels.hopper.memory import keep_shared, reserve_shared
from muse_kernels.hopper.scratch import zeroed_scratch
from muse_kernels.hopper.threads import Registers, bar_sync, no_unroll, opaque, thread_index, warp_index


@gluon.jit
def _sum_segment(
    segment: Segment, scales: Registers, block: Block, warp: gl.tensor, buffers: GqaBuffers, plan: GqaPlan
) -> None:
    """Leaves every team's sums in shared memory."""
    STRIDE: gl.constexpr = plan.teams * plan.step_keys
    position = segment.first + team_of(warp, plan) * plan.step_keys
    entries = [load_entry(position + i * STRIDE, warp, segment, buffers, plan) for i in indices(plan.stages)]
    prepare_new_tokens(segment, scales, block, warp, buffers, plan)
    if plan.is_wide:
        fence_proxy_async()
    bar_sync(GQA_BARRIER, 32 * plan.warps)
    for i in gl.static_range(plan.stages):
        request_step(stage_of(i, warp, plan), entries[i], position + i * STRIDE, warp, segment, block, buffers, plan)

    STEP: gl.constexpr = wide_step if plan.is_wide else narrow_step
    # A wide team has too few warps beside it to hide the time that its copies take to issue.
    HAS_ONE_PAGE_PATH: gl.constexpr = plan.is_wide and plan.page >= WARP_KEYS
    sums, index, scale = start_wide(plan) if plan.is_wide else start_narrow(plan), 0, scales[0] * plan.rule.scale
    while position < segment.end:
        no_unroll()
        stage = stage_of(index, warp, plan)
        cp_async_wait(plan.stages - 1)
        sums, entry = STEP(sums, stage, position, scale, warp, segment.request, block, plan)
        request_step(
            stage, entry, position + plan.stages * STRIDE, warp, segment, block, buffers, plan, HAS_ONE_PAGE_PATH
        )
        position, index = position + STRIDE, gl.where(index == plan.stages - 1, 0, index + 1)
    if plan.is_wide:
        store_wide(sums, warp, plan)
    else:
        store_narrow(sums, warp, plan)
    bar_sync(GQA_BARRIER, 32 * plan.warps)


@gluon.jit
def _finish_segment(
    request: Request,
    begins: gl.tensor,
    ends: gl.tensor,
    value_scale: gl.tensor,
    block: Block,
    buffers: GqaBuffers,
    plan: GqaPlan,
) -> None:
    """`begins` and `ends` say whether the segment has the request's first step and its last."""
    for piece in range(thread_index(), plan.pieces, 32 * plan.warps):
        no_unroll()
        exists = is_query(row_and_channels(piece, plan)[0], request, block, plan)
        if plan.rule.norms_all_heads or exists:  # every lane of a warp must take part in a norm
            sums = cta_sums(piece, plan)
            if plan.shares > 0 and not (begins & ends):
                if exists:
                    post_part(sums, piece, begins, buffers, plan)
            else:
                scale = output_scale(sums, value_scale, plan)
                if exists:
                    store_output(sums, piece, request, scale, block, buffers, plan)


@gluon.jit
def _attend_to_share(
    number: gl.tensor, scales: Registers, block: Block, warp: gl.tensor, buffers: GqaBuffers, plan: GqaPlan
) -> None:
    open_slots(buffers, plan)
    share = find_share(number, buffers, plan)
    request, first_step = share.request, number * share.steps - share.start  # counted from the request's first
    while (request < buffers.requests) & (first_step + share.steps > 0):
        no_unroll()
        whole, end_step = whole_request(request, buffers, plan), first_step + share.steps
        steps = counted_steps(whole, share, plan)
        if buffers.starts is None or is_query(0, whole.request, block, plan):
            _sum_segment(part_of(whole, first_step, end_step, plan), scales, block, warp, buffers, plan)
            _finish_segment(whole.request, first_step <= 0, end_step >= steps, scales[1], block, buffers, plan)
        # Otherwise the compiler would step every address that depends on the request, each in registers of its own.
        request, first_step = opaque(request + 1), first_step - steps

    if (share.request < buffers.requests) & (share.start < number * share.steps):
        whole, first_share = whole_request(share.request, buffers, plan), share.start // share.steps
        parts = gl.cdiv(share.start + counted_steps(whole, share, plan), share.steps) - first_share
        finish_shared_request(whole.request, number - first_share, parts, scales[1], block, warp, buffers, plan)


@gluon.jit
def _scale_of(scale: gl.tensor, IS_FOR_EACH_HEAD: gl.constexpr, block: Block) -> gl.tensor:
    return gl.to_tensor(1.0) if scale is None else gl.load(scale + (block.kv_head if IS_FOR_EACH_HEAD else 0))


@gluon.jit
def _attend(buffers: GqaBuffers, table_entries: gl.tensor, plan: GqaPlan) -> None:
    warp, number = warp_index(), gl.program_id(0) // (plan.kv_heads * plan.blocks)  # of a request or a share
    block = Block(gl.program_id(0) // plan.blocks % plan.kv_heads, gl.program_id(0) % plan.blocks * plan.rows)
    prefetch_table(buffers.cache.page_table, table_entries)
    grid_dependency_sync()
    key_scale = _scale_of(buffers.cache.key_scale, plan.has_key_scales, block)
    scales = key_scale, _scale_of(buffers.cache.value_scale, plan.has_value_scales, block)
    if plan.shares:
        _attend_to_share(number, scales, block, warp, buffers, plan)
    else:
        whole = whole_request(number, buffers, plan)
        if buffers.starts is None or is_query(0, whole.request, block, plan):
            _sum_segment(whole, scales, block, warp, buffers, plan)
            _finish_segment(whole.request, True, True, scales[1], block, buffers, plan)


@gluon.jit(do_not_specialize=["requests", "table_pitch", "prefetched_entries"])
def _gqa_kernel(
    others: gl.tuple, requests: gl.tensor, table_pitch: gl.tensor, prefetched_entries: gl.tensor, plan: GqaPlan
) -> None:
    """The three sizes stand outside the tuple, within which Triton would compile again for a 1 or a multiple of 16."""
    shared = reserve_shared(plan.shared_bytes)
    _attend(GqaBuffers(*others, requests, table_pitch), prefetched_entries, plan)  # type: ignore[call-arg]
    keep_shared(shared)


def gqa_attention(
    inputs: GqaInputs,
    cache: PagedCache,
    weights: GqaWeights,
    rule: GqaRule,
    ragged: Ragged | None = None,
    out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the output, in the shape of the queries, and each head's log-sum-exp."""
    q, requests = inputs.q, len(cache.lengths)
    out, lse = q.new_empty(q.shape) if out is None else out, q.new_empty(q.shape[:3], dtype=torch.float32)
    if INTERPRETED:
        plain_gqa(inputs, ragged, cache, weights, rule, out, lse)
        return out, lse
    q_len, group, head_dim = ragged.most if ragged else q.shape[1], q.shape[2] // cache.k.shape[2], q.shape[3]
    tiling = gqa_tiling(requests, cache.k.shape[2], q_len, group, head_dim, head_dim * cache.k.itemsize, rule.window)
    tiling = with_whole_heads(tiling, head_dim) if rule.norms_all_heads else tiling
    plan = plan_gqa(inputs, ragged, cache, weights, rule, tiling)
    ctas = (plan.shares or requests) * plan.kv_heads * plan.blocks
    part_words = 2 * ctas * plan.rows * head_dim
    mailbox = zeroed_scratch(part_words + 2 * ctas * plan.pieces, q.device) if plan.shares else None
    buffers = GqaBuffers(
        inputs=inputs,
        strides=tuple((q if tensor is None else tensor).stride()[:3] for tensor in (*inputs, out)),
        starts=ragged.starts if ragged else None,
        cache=cache._replace(new_rows=cache.new_rows.view(torch.int32) if plan.has_new_keys else cache.lengths),
        cache_rows=(cache_rows_of(cache.k), cache_rows_of(cache.v)),
        page=cache.k.shape[1],
        weights=weights,
        out=out,
        lse=lse,
        parts=mailbox,
        part_lse=None if mailbox is None else mailbox[part_words:],
        requests=requests,
        table_pitch=cache.page_table.stride(0),
    )
    entries = requests * buffers.table_pitch
    arguments = buffers[:-2], *buffers[-2:], entries if 4 * entries <= SMALL_TABLE_BYTES else 0, compile_time(plan)
    launch_kernel(_gqa_kernel, (ctas,), *arguments, num_warps=plan.warps, maxnreg=tiling.registers)
    return out, lse
