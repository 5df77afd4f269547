"""Ordinary attention in one launch.

A CTA has one block of queries. Where requests are short or very many it takes a whole one. Otherwise there is a CTA
for each SM, and they take equal shares of all the keys, whatever the lengths. Neighbours read the same cache rows.

Decoding is little arithmetic, so the loop has no producers and no barriers. The warps take steps in turn, and each
copies its keys and values to stages of its own. Their sums are merged within the CTA, and then across a request's CTAs.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.gqa.loads import load_entry, next_entry, request_step
from muse_kernels.attention.gqa.new_tokens import is_query, prepare_new_tokens
from muse_kernels.attention.gqa.parts import merge_parts, open_slots, post_part
from muse_kernels.attention.gqa.plain import plain_gqa
from muse_kernels.attention.gqa.plan import (
    GQA_BARRIER,
    LIGHT_BLOCK_SUMS,
    MMA_ROWS,
    STEP_KEYS,
    Block,
    GqaBuffers,
    GqaPlan,
    Segment,
    plan_gqa,
)
from muse_kernels.attention.gqa.problem import GqaInputs, GqaRule, GqaWeights
from muse_kernels.attention.gqa.shares import count_steps, find_share, part_of, whole_request
from muse_kernels.attention.gqa.step import attend_to_stage, nothing_attended
from muse_kernels.attention.gqa.sums import cta_sums, row_and_channel, store_output, store_warp_sums
from muse_kernels.attention.prefetch import prefetch_table
from muse_kernels.attention.problem import PagedCache
from muse_kernels.hopper.compile_time import compile_time, indices
from muse_kernels.hopper.copies import cp_async_wait
from muse_kernels.hopper.launch import INTERPRETED, grid_dependency_sync, launch_kernel
from muse_kernels.hopper.memory import keep_shared, reserve_shared, shared_base
from muse_kernels.hopper.scratch import zeroed_scratch
from muse_kernels.hopper.threads import Registers, bar_sync, no_unroll, sync_warp, thread_index, warp_index


@gluon.jit
def _attend_to_segment(
    segment: Segment, scales: Registers, block: Block, warp: gl.tensor, buffers: GqaBuffers, plan: GqaPlan
) -> None:
    """Leaves every warp's sums in shared memory."""
    STRIDE: gl.constexpr = plan.warps * STEP_KEYS
    position, ring = segment.first + warp * STEP_KEYS, shared_base() + plan.rings + warp * plan.ring_bytes
    entries = [load_entry(position + i * STRIDE, segment, buffers, plan) for i in indices(plan.stages)]
    prepare_new_tokens(segment, scales, block, warp, buffers, plan)
    bar_sync(GQA_BARRIER, 32 * plan.warps)
    for i in gl.static_range(plan.stages):
        request_step(ring + i * plan.stage_bytes, entries[i], position + i * STRIDE, segment, block, buffers, plan)

    states = [nothing_attended(plan) for _ in indices(plan.rows // MMA_ROWS)]
    stage, scale = ring, scales[0] * plan.rule.scale
    while position < segment.end:
        no_unroll()
        cp_async_wait(plan.stages - 1)
        sync_warp()
        states = attend_to_stage(states, stage, segment.length - position, scale, block, plan)
        entry = next_entry(stage, plan)
        sync_warp()
        request_step(stage, entry, position + plan.stages * STRIDE, segment, block, buffers, plan)
        position += STRIDE
        stage = gl.where(stage == ring + (plan.stages - 1) * plan.stage_bytes, ring, stage + plan.stage_bytes)
    store_warp_sums(states, warp, plan)
    bar_sync(GQA_BARRIER, 32 * plan.warps)


@gluon.jit
def _finish_segment(
    request: gl.tensor,
    begins: gl.tensor,
    ends: gl.tensor,
    value_scale: gl.tensor,
    block: Block,
    buffers: GqaBuffers,
    plan: GqaPlan,
) -> None:
    """`begins` and `ends` say whether the segment has the request's first step and its last."""
    for quad in range(thread_index(), plan.rows * plan.head_dim // 4, 32 * plan.warps):
        no_unroll()
        if is_query(row_and_channel(quad, plan)[0], block, plan):
            sums = cta_sums(quad, plan)
            if plan.shares > 0 and not (begins & ends):
                post_part(sums, quad, begins, buffers, plan)
            else:
                store_output(sums, quad, request, value_scale, block, buffers, plan)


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
        _attend_to_segment(part_of(whole, first_step, end_step, plan), scales, block, warp, buffers, plan)
        steps = count_steps(whole, plan)
        _finish_segment(request, first_step <= 0, end_step >= steps, scales[1], block, buffers, plan)
        request, first_step = request + 1, first_step - steps

    if (share.request < buffers.requests) & (share.start < number * share.steps):
        end = share.start + count_steps(whole_request(share.request, buffers, plan), plan)
        first_share = share.start // share.steps
        parts = gl.cdiv(end, share.steps) - first_share
        merge_parts(share.request, number - first_share, parts, scales[1], block, warp, buffers, plan)


@gluon.jit
def _scale_of(scale: gl.tensor) -> gl.tensor:
    return gl.to_tensor(1.0) if scale is None else gl.load(scale)


@gluon.jit
def _gqa_kernel(buffers: GqaBuffers, plan: GqaPlan) -> None:
    shared, warp = reserve_shared(plan.rings + plan.warps * plan.ring_bytes), warp_index()
    number = gl.program_id(0) // (plan.kv_heads * plan.blocks)  # of a request or a share
    block = Block(gl.program_id(0) // plan.blocks % plan.kv_heads, gl.program_id(0) % plan.blocks * plan.rows)
    if plan.prefetches_table:
        prefetch_table(buffers.cache.page_table, buffers.requests * buffers.most_pages)
    grid_dependency_sync()
    scales = _scale_of(buffers.cache.key_scale), _scale_of(buffers.cache.value_scale)
    if plan.shares:
        _attend_to_share(number, scales, block, warp, buffers, plan)
    else:
        _attend_to_segment(whole_request(number, buffers, plan), scales, block, warp, buffers, plan)
        _finish_segment(number, True, True, scales[1], block, buffers, plan)
    keep_shared(shared)


def gqa_attention(
    inputs: GqaInputs, cache: PagedCache, weights: GqaWeights, rule: GqaRule
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output, in the shape of the queries, and each head's log-sum-exp."""
    if INTERPRETED:
        return plain_gqa(inputs, cache, weights, rule)
    q, plan = inputs.q, plan_gqa(inputs, cache, weights, rule)
    ctas = (plan.shares or len(q)) * plan.kv_heads * plan.blocks
    quads = 2 * ctas * plan.rows * plan.head_dim // 4
    mailbox = zeroed_scratch(5 * quads, q.device) if plan.shares else None
    buffers = GqaBuffers(
        inputs=inputs,
        strides=tuple((own if own is not None else q).stride()[:3] for own in inputs),
        cache=cache._replace(new_rows=cache.new_rows.view(torch.int32)),
        weights=weights,
        out=q.new_empty(q.shape),
        lse=q.new_empty(q.shape[:3], dtype=torch.float32),
        parts=mailbox,
        part_lse=None if mailbox is None else mailbox[4 * quads :],
        requests=len(q),
        most_pages=cache.page_table.shape[1],
    )
    registers = 128 if plan.rows * plan.head_dim <= LIGHT_BLOCK_SUMS else 255
    launch_kernel(_gqa_kernel, (ctas,), buffers, compile_time(plan), num_warps=plan.warps, maxnreg=registers)
    return buffers.out, buffers.lse
