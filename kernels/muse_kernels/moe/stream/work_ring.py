"""How the warp that draws a CTA's items hands them to its other warps.

Working an item out is a long chain of shuffles. One warp does it ahead of time, and the others only read the result.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import (
    BARRIER_BYTES,
    PipelineState,
    advance,
    full_barrier,
    make_pipeline_state,
    wait_empty,
    wait_full,
    warp_arrive,
)
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_shared, shared_base, store_shared
from muse_kernels.hopper.threads import lane_index, shuffle
from muse_kernels.moe.stream.plan import WORK_ITEM_BYTES, WORK_STAGES, StreamPlan
from muse_kernels.moe.stream.schedule import WorkItem


@gluon.jit
def make_pipelines(plan: StreamPlan) -> tuple[PipelineState, PipelineState]:
    """Returns the ring of stages and the ring of work items."""
    pipe = make_pipeline_state(shared_base() + plan.stage_barriers, plan.stages)
    return pipe, make_pipeline_state(shared_base() + plan.work_barriers, WORK_STAGES)


@gluon.jit
def summed_barrier(work_pipe: PipelineState, plan: StreamPlan) -> gl.tensor:
    return shared_base() + plan.item_barriers + work_pipe.stage * 2 * BARRIER_BYTES


@gluon.jit
def stored_barrier(work_pipe: PipelineState, plan: StreamPlan) -> gl.tensor:
    return summed_barrier(work_pipe, plan) + BARRIER_BYTES


@gluon.jit
def announce_item(item: WorkItem, work_pipe: PipelineState, plan: StreamPlan) -> PipelineState:
    place = shared_base() + plan.work_items + WORK_ITEM_BYTES * work_pipe.stage
    is_first = lane_index() == 0
    wait_empty(work_pipe)
    store_shared(place, (item.past_the_end, item.is_down.to(gl.int32), item.expert, item.routes), is_first)
    store_shared(place + 16, (item.first_route, item.first_n_tile, item.n_tiles, item.k_slices), is_first)
    store_shared(place + 32, (item.steps, item.tile, item.first_rank, 0), is_first)
    warp_arrive(full_barrier(work_pipe))
    return advance(work_pipe)


@gluon.jit
def wait_work_item(work_pipe: PipelineState, plan: StreamPlan, SLEEPS: gl.constexpr = False) -> WorkItem:
    place = shared_base() + plan.work_items + WORK_ITEM_BYTES * work_pipe.stage
    wait_full(work_pipe, SLEEPS)
    # A shuffle shows the assembler that all lanes agree.
    vectors = [[shuffle(word, 0) for word in load_shared(place + 16 * i, 4)] for i in indices(3)]
    past_the_end, is_down, expert, routes = vectors[0]
    first_route, first_n_tile, n_tiles, k_slices = vectors[1]
    steps, tile, first_rank, _ = vectors[2]
    return WorkItem(
        is_down=is_down != 0,
        expert=expert,
        tile=tile,
        first_rank=first_rank,
        first_route=first_route,
        routes=routes,
        first_n_tile=first_n_tile,
        n_tiles=n_tiles,
        k_slices=k_slices,
        steps=steps,
        past_the_end=past_the_end,
    )
