"""The routed experts in one launch of one CTA for each SM.

The time is one read of the active experts' weights, so everything else is arranged to happen
while that stream runs. CTAs draw items from a queue. One warp requests an item's weights into a
ring; sixteen warps decode them in registers, straight into the MMA's A operand. Down items follow
gate-and-up items in the same queue, so their weights arrive while their inputs are still being
made. CTAs that find the queue empty finish the tokens.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import (
    advance,
    fence_proxy_async,
    init_pipeline,
    warp_arrive,
)
from muse_kernels.hopper.compile_time import compile_time, rounded_up
from muse_kernels.hopper.launch import grid_dependency_sync, launch_kernel, sm_count
from muse_kernels.hopper.memory import (
    keep_shared,
    load_global,
    load_shared,
    reserve_shared,
    shared_base,
    store_shared,
)
from muse_kernels.hopper.scratch import zeroed_scratch
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    bar_arrive,
    lane_index,
    sync_warp,
    thread_index,
    warp_index,
)
from muse_kernels.moe.layout import UNIT_K
from muse_kernels.moe.problem import Routes
from muse_kernels.moe.stream.activations import produce_activations
from muse_kernels.moe.stream.banks import describe_banks, read_schedule
from muse_kernels.moe.stream.consumers import consume_item
from muse_kernels.moe.stream.gathered import gather_tokens
from muse_kernels.moe.stream.masks import clear_masks, load_route_ids, mark_routes
from muse_kernels.moe.stream.plan import (
    CONSUMER_THREADS,
    CONSUMER_WARPS,
    FINISHED,
    GATHERING_BARRIER,
    PIECES,
    WORK_STAGES,
    StreamBuffers,
    StreamPlan,
    StreamTiling,
    plan_stream,
)
from muse_kernels.moe.stream.prefetch import prefetch_guessed_expert, prefetch_inputs
from muse_kernels.moe.stream.producers import (
    produce_weights,
    signal_progress,
    wait_inputs,
)
from muse_kernels.moe.stream.schedule import WorkItem
from muse_kernels.moe.stream.tokens import finish_token
from muse_kernels.moe.stream.weights import StreamExperts
from muse_kernels.moe.stream.work_ring import make_pipelines, stored_barrier, wait_work_item


@gluon.jit
def _factor_of(item: WorkItem, buffers: StreamBuffers, plan: StreamPlan) -> gl.tensor:
    if plan.banks == 1:
        factor = load_shared(shared_base() + plan.factors + 8 * item.expert + gl.where(item.is_down, 4, 0), 1)[0]
    else:
        factors = gl.where(item.is_down, buffers.down.factors, buffers.gate_up.factors)
        factor = load_global(factors + item.expert, True, (0,))[0]
    return as_float(factor)


@gluon.jit
def _consume(ids: Registers, buffers: StreamBuffers, plan: StreamPlan) -> None:
    warp = warp_index()
    is_expert = lane_index() < plan.experts
    factors = [
        load_global(matrices.factors + lane_index(), is_expert, (0,))[0] for matrices in (buffers.gate_up, buffers.down)
    ]
    mark_routes(ids, plan)
    if plan.banks > 1:
        describe_banks(warp, plan)
    schedule = read_schedule(plan)
    wait_inputs(plan)
    if plan.gathers:
        gather_tokens(schedule, buffers, plan)
        bar_arrive(GATHERING_BARRIER, CONSUMER_THREADS + 32)

    # Tall tiles leave no registers for the factors. Every warp stores the same, so that none waits for another.
    store_shared(shared_base() + plan.factors + 8 * lane_index(), factors, True)
    sync_warp()
    pipe, work_pipe = make_pipelines(plan)
    item = wait_work_item(work_pipe, plan)
    while item.past_the_end < 0:
        pipe = consume_item(item, _factor_of(item, buffers, plan), warp, pipe, work_pipe, buffers, plan)
        warp_arrive(stored_barrier(work_pipe, plan))
        work_pipe = advance(work_pipe)
        item = wait_work_item(work_pipe, plan)

    # Each CTA draws exactly one work index past the end, so these number the CTAs in the order that they fall idle.
    first_token = item.past_the_end * plan.finish_tokens + warp // (CONSUMER_WARPS // plan.finish_tokens)
    for token in range(first_token, buffers.tokens, gl.num_programs(0) * plan.finish_tokens):
        finish_token(token, schedule, buffers, plan)


@gluon.jit
def _init_shared(plan: StreamPlan) -> None:
    thread = thread_index()
    clear_masks(plan)
    FULL_ARRIVALS: gl.constexpr = 1 + 32  # the weights' warp, and each lane of the activations'
    init_pipeline(shared_base() + plan.stage_barriers, plan.stages, FULL_ARRIVALS, CONSUMER_WARPS, thread == 0)
    init_pipeline(shared_base() + plan.work_barriers, WORK_STAGES, 1, 1, thread == 32)
    init_pipeline(shared_base() + plan.item_barriers, WORK_STAGES, CONSUMER_WARPS, CONSUMER_WARPS, thread == 64)
    fence_proxy_async()


@gluon.jit
def _stream_kernel(buffers: StreamBuffers, plan: StreamPlan) -> None:
    gl.static_assert(gl.num_warps() == CONSUMER_WARPS and plan.banks <= 32, "a schedule has a lane for each bank")
    shared = reserve_shared(plan.shared_bytes)
    _init_shared(plan)
    if not plan.are_routes_ready:
        grid_dependency_sync()
    ids = load_route_ids(buffers, plan)
    prefetch_inputs(buffers, plan)
    prefetch_guessed_expert(buffers, plan)
    gl.warp_specialize(
        [
            (_consume, (ids, buffers, plan)),
            (produce_weights, (buffers, plan)),
            (produce_activations, (buffers, plan)),
            (signal_progress, (buffers, plan)),
        ],
        [1, 1, 1],
        [64, 64, 64],
    )
    keep_shared(shared)


def stream_experts(
    x: torch.Tensor, routes: Routes, weights: StreamExperts, tiling: StreamTiling, are_routes_ready: bool = False
) -> torch.Tensor:
    tokens, hidden = x.shape
    experts = len(weights.down.packed)
    top_k = routes.ids.shape[1]
    most_routes = tokens * top_k
    if tiling.gathers:  # each expert's rows are padded to a multiple of eight
        most_routes += 7 * min(experts, most_routes)
    mailbox_words = most_routes * hidden // 2
    counter_words = FINISHED.value + (experts + most_routes // tiling.tile) * PIECES.value
    scratch = zeroed_scratch(mailbox_words + counter_words, x.device)
    h = x.new_empty(most_routes, weights.inner)
    counters = scratch[mailbox_words:]
    gathered = x.new_empty(most_routes, rounded_up(hidden, UNIT_K.value)) if tiling.gathers else x
    out = torch.empty_like(x)
    buffers = StreamBuffers(
        x=x,
        routes=routes,
        gate_up=weights.gate_up,
        down=weights.down,
        gain=weights.norm.gain,
        gathered=gathered,
        h=h,
        y=scratch,
        counters=counters,
        out=out,
        tokens=tokens,
    )
    plan = plan_stream(tokens, top_k, weights, tiling, are_routes_ready)
    launch_kernel(_stream_kernel, (sm_count(x.device),), buffers, compile_time(plan), num_warps=CONSUMER_WARPS.value)
    return out
