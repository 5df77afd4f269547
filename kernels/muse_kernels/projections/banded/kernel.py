"""out = x @ W.T for up to a few hundred tokens, in one launch.

The weights are read once, so they are wgmma's wide operand and are decoded in its registers. A CTA
owns a band or two of them. Where that would leave SMs idle or read too much of x, the CTAs of a
cluster split K, and add their sums through one another's shared memory.

An epilogue takes the place of the kernel that would read the output next. The output then goes to
a mailbox, from which each token's row is collected by one CTA.
"""

from typing import Any, NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from muse_kernels.hopper.barriers import PipelineState, advance, fence_proxy_async, init_pipeline, release, wait_full
from muse_kernels.hopper.clusters import cluster_arrive, launch_clusters
from muse_kernels.hopper.compile_time import compile_time, padded
from muse_kernels.hopper.copies import tensor_map
from muse_kernels.hopper.launch import LAUNCH_OPTIONS
from muse_kernels.hopper.memory import keep_shared, reserve_shared, shared_base
from muse_kernels.hopper.scratch import zeroed_scratch
from muse_kernels.hopper.threads import (
    Registers,
    bar_arrive,
    bar_sync,
    elect_one,
    no_unroll,
    opaque,
    sync_warp,
    warp_index,
    zero_registers,
)
from muse_kernels.hopper.wgmma import wgmma_async, wgmma_wait
from muse_kernels.projections.banded.blocks import BAND_HEIGHT, BLOCK_DEPTH, PLAIN_BLOCK_BYTES, Blocks, load_strip
from muse_kernels.projections.banded.feed import feed_ring
from muse_kernels.projections.banded.plan import (
    BLOCK_ROW_BYTES,
    START_BARRIER,
    BandedBuffers,
    BandedPlan,
    BandedTiling,
    band_ring,
    band_share,
    plan_bands,
    rider_parts,
    stage_of,
)
from muse_kernels.projections.banded.sums import open_inbox, post_rider_sums, send_sums, store_outputs


class Epilogue(NamedTuple):
    """Two Gluon functions that are run for every token. All CTAs must fit on the GPU at once."""

    # By one spare warp, beside the product and even before the previous kernel has finished:
    # (token, its rows of the rider's mailbox, arguments, the number of those rows).
    begin: Any
    # By all 16 warps of a CTA: (token, its row of the mailbox, 512 bytes of shared memory, arguments, the row's width).
    finish: Any
    arguments: tuple
    rider: Blocks | None = None  # an FP32 matrix of a few bands that x is also multiplied by


@gluon.jit
def _start_step(
    sums: Registers, pipe: PipelineState, warp: gl.tensor, plan: BandedPlan, BLOCK_BYTES: gl.constexpr
) -> Registers:
    band, team = (warp >> 2) % plan.bands, (warp >> 2) // plan.bands
    wait_full(pipe)
    block = stage_of(pipe, plan) + plan.weights_at + (band * plan.teams + team) * BLOCK_BYTES
    x = stage_of(pipe, plan) + team * plan.tokens * BLOCK_ROW_BYTES
    return wgmma_async(sums, load_strip(block, warp & 3, BLOCK_BYTES), x)


@gluon.jit
def _multiply_band(
    steps: gl.tensor, pipe: PipelineState, warp: gl.tensor, plan: BandedPlan, BLOCK_BYTES: gl.constexpr
) -> tuple[Registers, PipelineState]:
    sums, oldest = zero_registers(plan.tokens // 2), pipe
    steps = opaque(steps)
    gl.assume(steps > 0)  # a way round the loop would make the assembler wait for every product
    for step in range(0, steps, 2 if plan.overlaps else 1):
        no_unroll()
        if plan.overlaps:  # two steps in each round, because an operand in flight must keep its registers
            for half in gl.static_range(2):
                sums, pipe = wgmma_wait(_start_step(sums, pipe, warp, plan, BLOCK_BYTES), 1), advance(pipe)
                if step + half > 0:
                    oldest = release(oldest)
        else:
            sums = wgmma_wait(_start_step(sums, pipe, warp, plan, BLOCK_BYTES), 0)
            pipe = release(pipe)
    if plan.overlaps:
        sums = wgmma_wait(sums, 0)
        release(oldest)
    return sums, pipe


@gluon.jit
def _multiply_bands(warp: gl.tensor, tokens: gl.tensor, buffers: BandedBuffers, plan: BandedPlan) -> None:
    pipe = band_ring(plan)
    if plan.rider_steps > 0:
        sums, pipe = _multiply_band(plan.rider_steps, pipe, warp, plan, PLAIN_BLOCK_BYTES)
        post_rider_sums(sums, warp, tokens, buffers, plan)
    send_sums(_multiply_band(band_share(plan).steps, pipe, warp, plan, plan.block_bytes)[0], warp, plan)


@gluon.jit
def _open_barriers(plan: BandedPlan) -> None:
    init_pipeline(shared_base() + plan.barriers, plan.stages, 1, 4 * plan.bands * plan.teams, True)
    if plan.splits > 1:
        open_inbox(plan)
    fence_proxy_async()


@gluon.jit(do_not_specialize=["tokens"])
def _banded_kernel(
    x: tma.tensor_descriptor,  # reached through `tensor_map`
    tokens: gl.tensor,
    buffers: BandedBuffers,
    plan: BandedPlan,
    BEGIN: gl.constexpr,
    FINISH: gl.constexpr,
    arguments: gl.tuple,
) -> None:
    FEEDER: gl.constexpr = 4 * plan.bands * plan.teams  # the warp after those that multiply; the rest are spare
    shared, warp = reserve_shared(plan.shared_bytes), warp_index()
    ctas, cta = gl.num_programs(0) * gl.num_programs(1), gl.program_id(0) + gl.program_id(1) * gl.num_programs(0)
    if warp == FEEDER:
        x_map = tensor_map("_banded_kernel")
        if elect_one():
            _open_barriers(plan)
        if plan.splits > 1 and plan.inbox > 0:
            cluster_arrive()
        bar_arrive(START_BARRIER, 32 * gl.num_warps())
        if elect_one():
            feed_ring(x_map, buffers, plan)
        sync_warp()
    else:
        if plan.splits > 1 and plan.inbox > 0:
            cluster_arrive()
        bar_sync(START_BARRIER, 32 * gl.num_warps())
        if warp < FEEDER:
            _multiply_bands(warp, tokens, buffers, plan)
        elif BEGIN is not None:
            PARTS: gl.constexpr = rider_parts(plan.k, plan.rider_steps)
            for token in range(cta + (warp - FEEDER - 1) * ctas, tokens, (gl.num_warps() - FEEDER - 1) * ctas):
                BEGIN(token, buffers.rider_sums + token * PARTS * plan.rider_bands * 32, arguments, PARTS)
    if plan.splits > 1 and plan.inbox == 0 and warp >= FEEDER:  # the others have arrived in `send_sums`
        cluster_arrive()
    store_outputs(warp, tokens, buffers, plan, FINISH is not None)
    if FINISH is not None:
        for token in range(cta, tokens, ctas):
            no_unroll()
            FINISH(token, buffers.out + token * (plan.n // 2), shared_base() + plan.scratch, arguments, plan.n)
    keep_shared(shared)


def _launch_banded(x: torch.Tensor, buffers: BandedBuffers, plan: BandedPlan, epilogue: Epilogue) -> None:
    boxes = TensorDescriptor.from_tensor(x, [plan.tokens, BLOCK_DEPTH.value], gl.NVMMASharedLayout(128, 16))
    grid = plan.n * plan.parts // (BAND_HEIGHT.value * plan.bands), triton.cdiv(len(x), plan.tokens)
    arguments = boxes, len(x), buffers, compile_time(plan), epilogue.begin, epilogue.finish, epilogue.arguments
    warps = padded(4 * plan.bands * plan.teams + 1)
    launch_clusters(_banded_kernel, grid, plan.splits, *arguments, num_warps=warps, **LAUNCH_OPTIONS)


def banded_linear(
    x: torch.Tensor, weights: Blocks, n: int, parts: int, tiling: BandedTiling, prefetch: int = 0
) -> torch.Tensor:
    words = x.new_empty(len(x), n * parts // 2, dtype=torch.int32)
    plan = plan_bands(len(x), n, parts, weights, rider_bands=0, tiling=tiling, prefetch=prefetch)
    _launch_banded(x, BandedBuffers(weights, words, weights, words), plan, Epilogue(None, None, ()))
    return words.view(torch.bfloat16 if parts == 1 else torch.float32)


def banded_linear_into(
    epilogue: Epilogue, x: torch.Tensor, weights: Blocks, n: int, tiling: BandedTiling, prefetch: int
) -> None:
    rider_bands = len(epilogue.rider.words) if epilogue.rider else 0
    plan = plan_bands(len(x), n, 1, weights, rider_bands, tiling, prefetch)
    rider_words = len(x) * rider_parts(plan.k, plan.rider_steps) * rider_bands * BAND_HEIGHT.value // 2
    mailbox = zeroed_scratch(rider_words + len(x) * n // 2, x.device)
    _launch_banded(x, BandedBuffers(weights, mailbox[rider_words:], epilogue.rider or weights, mailbox), plan, epilogue)
