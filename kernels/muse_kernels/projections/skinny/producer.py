"""The producers. A stage has a block of K for each K slice: x's, swizzled for wgmma, then each N tile's.

Either one lane requests both, or the weights have a lane of their own, which never waits for the previous kernel.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import PipelineState, advance, arrive_expect_tx, full_barrier, wait_empty, wait_full
from muse_kernels.hopper.copies import cp_async_bulk, tma_load
from muse_kernels.hopper.launch import grid_dependency_sync, grid_dependency_wait
from muse_kernels.hopper.memory import prefetch_l2_bulk
from muse_kernels.hopper.threads import no_unroll, opaque
from muse_kernels.projections.blocks import BLOCK_K, BLOCK_N, PLAIN_BLOCK_BYTES
from muse_kernels.projections.skinny.plan import (
    BLOCK_ROW_BYTES,
    SkinnyBuffers,
    SkinnyPlan,
    cta_share,
    router_share,
    skinny_pipeline,
    stage_address,
    x_barrier,
)


class StepSource(NamedTuple):
    first_block: gl.tensor  # along K
    weights: gl.tensor  # of the first N tile
    block_bytes: gl.tensor


@gluon.jit
def _locate(step: gl.tensor, buffers: SkinnyBuffers, plan: SkinnyPlan) -> StepSource:
    share = cta_share(plan)
    words = buffers.weights.words
    block_bytes = plan.block_bytes
    n_tile = share.first_n_tile
    block = share.first_block + (step - plan.router_steps) * plan.k_slices
    if plan.router_steps > 0:
        router = router_share(plan)
        is_router = step < plan.router_steps
        n_tile = gl.where(is_router, router.first_n_tile, n_tile)
        words = gl.where(is_router, buffers.router.words, words)
        block = gl.where(is_router, router.first_block + step * plan.k_slices, block)
        block_bytes = gl.where(is_router, PLAIN_BLOCK_BYTES, block_bytes)
    return StepSource(block, words + (n_tile * (plan.k // BLOCK_K) + block) * (block_bytes >> 2), block_bytes)


@gluon.jit
def _n_tile_weights(source: StepSource, n_tile: gl.tensor, plan: SkinnyPlan) -> gl.tensor:
    """Returns the address of an N tile's blocks for the step. Past the matrix's end it gives the last N tile again."""
    if plan.has_ragged_n and plan.n_tiles > 1:
        n_tile = gl.minimum(n_tile, (plan.n * plan.parts - 1) // BLOCK_N - cta_share(plan).first_n_tile)
    return source.weights + n_tile * (plan.k // BLOCK_K) * (source.block_bytes >> 2)


@gluon.jit
def _request_weight_blocks(source: StepSource, pipe: PipelineState, plan: SkinnyPlan) -> None:
    """Copies a step's weights. Also tells the barrier to expect the step's x, unless x has a barrier of its own."""
    size = plan.k_slices * source.block_bytes
    arrive_expect_tx(full_barrier(pipe), (0 if plan.in_flight else plan.weights_at) + plan.n_tiles * size, True)
    for n_tile in gl.static_range(plan.n_tiles):
        target = stage_address(pipe, plan) + plan.weights_at + n_tile * size
        weights = _n_tile_weights(source, n_tile, plan)
        full = full_barrier(pipe)
        if plan.has_ragged_k:
            for k_slice in gl.static_range(plan.k_slices):
                later = gl.minimum(k_slice, plan.k // BLOCK_K - 1 - source.first_block)
                block = weights + later * (plan.block_bytes // 4)
                cp_async_bulk(
                    target + k_slice * plan.block_bytes, block, plan.block_bytes, full, True, plan.evict_first
                )
        else:
            cp_async_bulk(target, weights, size, full, True, plan.evict_first)


@gluon.jit
def _request_x_boxes(
    x_map: gl.tensor, source: StepSource, pipe: PipelineState, barrier: gl.tensor, plan: SkinnyPlan
) -> None:
    for k_slice in gl.static_range(plan.k_slices):
        for token in gl.static_range(0, plan.tokens, plan.box_tokens):
            target = stage_address(pipe, plan) + (k_slice * plan.tokens + token) * BLOCK_ROW_BYTES
            first_token = cta_share(plan).first_token + token
            tma_load(target, x_map, first_token, (source.first_block + k_slice) * BLOCK_K, barrier)


@gluon.jit
def _request_early(buffers: SkinnyBuffers, plan: SkinnyPlan) -> None:
    """Weights depend on nothing, so they can be on their way while the previous kernel is still running."""
    pipe = skinny_pipeline(plan)
    for step in range(opaque(plan.early_steps)):
        no_unroll()
        _request_weight_blocks(_locate(step, buffers, plan), pipe, plan)
        pipe = advance(pipe)
    if plan.prefetched_steps > 0:
        source = _locate(max(plan.early_steps, plan.router_steps), buffers, plan)
        for n_tile in gl.static_range(plan.n_tiles):
            prefetch_l2_bulk(
                _n_tile_weights(source, n_tile, plan), plan.prefetched_steps * plan.k_slices * plan.block_bytes, True
            )


@gluon.jit
def produce_stages(x_map: gl.tensor, buffers: SkinnyBuffers, plan: SkinnyPlan) -> None:
    gl.static_assert(plan.prefetches or plan.router_steps == 0, "with a router, the next kernel must not start yet")
    if not plan.prefetches:
        grid_dependency_sync()
    _request_early(buffers, plan)
    if plan.router_steps > 0:
        grid_dependency_wait()
    elif plan.prefetches:
        grid_dependency_sync()
    pipe = skinny_pipeline(plan)
    for step in range(opaque(plan.router_steps + cta_share(plan).steps)):
        no_unroll()
        source = _locate(step, buffers, plan)
        if step >= plan.early_steps:
            wait_empty(pipe)
            _request_weight_blocks(source, pipe, plan)
        _request_x_boxes(x_map, source, pipe, full_barrier(pipe), plan)
        pipe = advance(pipe)


@gluon.jit
def produce_weights_ahead(buffers: SkinnyBuffers, plan: SkinnyPlan) -> None:
    """Fills a deep ring as the stages land. All at once, they would hold up the previous kernel's last loads and x."""
    pipe, oldest = skinny_pipeline(plan), skinny_pipeline(plan)
    for step in range(opaque(plan.router_steps + cta_share(plan).steps)):
        no_unroll()
        source = _locate(step, buffers, plan)
        if step >= plan.in_flight:
            wait_full(oldest)
            oldest = advance(oldest)
        wait_empty(pipe)
        _request_weight_blocks(source, pipe, plan)
        pipe = advance(pipe)


@gluon.jit
def produce_x(x_map: gl.tensor, buffers: SkinnyBuffers, plan: SkinnyPlan) -> None:
    if plan.router_steps > 0:
        grid_dependency_wait()
    else:
        grid_dependency_sync()
    pipe = skinny_pipeline(plan)
    for step in range(opaque(plan.router_steps + cta_share(plan).steps)):
        no_unroll()
        source = _locate(step, buffers, plan)
        wait_empty(pipe)
        arrive_expect_tx(x_barrier(pipe.stage, plan), plan.weights_at, True)
        _request_x_boxes(x_map, source, pipe, x_barrier(pipe.stage, plan), plan)
        pipe = advance(pipe)
