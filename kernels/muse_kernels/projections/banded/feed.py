"""The lane that fills the ring. A stage has a block of K for each team: x's, swizzled for wgmma, then each band's."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import PipelineState, advance, arrive_expect_tx, full_barrier, wait_empty
from muse_kernels.hopper.copies import cp_async_bulk, tma_load
from muse_kernels.hopper.launch import grid_dependency_sync
from muse_kernels.hopper.memory import prefetch_l2_bulk
from muse_kernels.hopper.threads import no_unroll, opaque
from muse_kernels.projections.banded.blocks import BLOCK_DEPTH, PLAIN_BLOCK_BYTES
from muse_kernels.projections.banded.plan import (
    BLOCK_ROW_BYTES,
    BandedBuffers,
    BandedPlan,
    band_ring,
    band_share,
    rider_share,
    stage_of,
)


class StepSource(NamedTuple):
    first_block: gl.tensor  # along K
    weights: gl.tensor  # of the first band
    block_bytes: gl.tensor


@gluon.jit
def _locate(step: gl.tensor, buffers: BandedBuffers, plan: BandedPlan) -> StepSource:
    share, words, block_bytes = band_share(plan), buffers.weights.words, plan.block_bytes
    band, block = share.first_band, share.first_block + (step - plan.rider_steps) * plan.teams
    if plan.rider_steps > 0:
        rider, rides = rider_share(plan), step < plan.rider_steps
        band, words = gl.where(rides, rider.first_band, band), gl.where(rides, buffers.rider.words, words)
        block = gl.where(rides, rider.first_block + step * plan.teams, block)
        block_bytes = gl.where(rides, PLAIN_BLOCK_BYTES, block_bytes)
    return StepSource(block, words + (band * (plan.k // BLOCK_DEPTH) + block) * (block_bytes >> 2), block_bytes)


@gluon.jit
def _band_weights(source: StepSource, band: gl.tensor, plan: BandedPlan) -> gl.tensor:
    return source.weights + band * (plan.k // BLOCK_DEPTH) * (source.block_bytes >> 2)


@gluon.jit
def _request_bands(source: StepSource, pipe: PipelineState, plan: BandedPlan) -> None:
    """Also tells the barrier to expect the step's x."""
    size = plan.teams * source.block_bytes
    arrive_expect_tx(full_barrier(pipe), plan.weights_at + plan.bands * size, True)
    for band in gl.static_range(plan.bands):
        target = stage_of(pipe, plan) + plan.weights_at + band * size
        cp_async_bulk(target, _band_weights(source, band, plan), size, full_barrier(pipe), True, plan.evict_first)


@gluon.jit
def _request_early(buffers: BandedBuffers, plan: BandedPlan) -> None:
    """Weights depend on nothing, so they can be on their way while the previous kernel is still running."""
    pipe = band_ring(plan)
    for step in range(opaque(plan.early_steps)):
        no_unroll()
        _request_bands(_locate(step, buffers, plan), pipe, plan)
        pipe = advance(pipe)
    if plan.prefetched_steps > 0:
        source = _locate(max(plan.early_steps, plan.rider_steps), buffers, plan)
        for band in gl.static_range(plan.bands):
            prefetch_l2_bulk(
                _band_weights(source, band, plan), plan.prefetched_steps * plan.teams * plan.block_bytes, True
            )


@gluon.jit
def feed_ring(x_map: gl.tensor, buffers: BandedBuffers, plan: BandedPlan) -> None:
    if plan.early_steps > 0:
        _request_early(buffers, plan)
    grid_dependency_sync()
    pipe, share = band_ring(plan), band_share(plan)
    for step in range(opaque(plan.rider_steps + share.steps)):
        no_unroll()
        source = _locate(step, buffers, plan)
        if step >= plan.early_steps:
            wait_empty(pipe)
            _request_bands(source, pipe, plan)
        for team in gl.static_range(plan.teams):
            target = stage_of(pipe, plan) + team * plan.tokens * BLOCK_ROW_BYTES
            tma_load(target, x_map, share.first_token, (source.first_block + team) * BLOCK_DEPTH, full_barrier(pipe))
        pipe = advance(pipe)
