"""out = x @ W.T for up to a few hundred tokens, in one launch.

The weights are read once, so they are wgmma's wide operand and are decoded in its registers. A CTA
owns up to three N tiles of them. Where that would leave SMs idle or read too much of x, the CTAs of a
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

from muse_kernels.hopper.barriers import (
    PipelineState,
    init_pipeline,
    mbarrier_init,
)
from muse_kernels.hopper.clusters import cluster_arrive, cluster_wait
from muse_kernels.hopper.compile_time import compile_time, padded
from muse_kernels.hopper.copies import swizzled_boxes, tensor_map
from muse_kernels.hopper.launch import launch_dependents, launch_kernel
from muse_kernels.hopper.memory import MOST_SHARED_BYTES, keep_shared, reserve_shared, shared_base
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
from muse_kernels.projections.blocks import BLOCK_N, PLAIN_BLOCK_BYTES, Blocks
from muse_kernels.projections.mainloop import RingPlaces, streaming_mainloop
from muse_kernels.projections.skinny.plan import (
    BLOCK_ROW_BYTES,
    EPILOGUE_BYTES,
    REQUESTED_BARRIER,
    START_BARRIER,
    SkinnyBuffers,
    SkinnyPlan,
    SkinnyTiling,
    cta_share,
    plan_skinny,
    router_parts,
    skinny_pipeline,
    x_barrier,
)
from muse_kernels.projections.skinny.producer import produce_stages, produce_weights_ahead, produce_x
from muse_kernels.projections.skinny.reduction import (
    open_inbox,
    open_mailbox,
    post_router_partials,
    send_partials,
    store_outputs,
)


class Epilogue(NamedTuple):
    """Three Gluon functions. All CTAs must fit on the GPU at once."""

    # A spare warpgroup calls this for every token, beside the product and perhaps before the previous kernel has ended.
    # It takes (token, its rows of the fused router's mailbox, shared memory, arguments, the number of those rows).
    begin: Any
    # This returns the weights that a thread keeps in registers.
    # It takes (whether the CTA has a token, arguments, a row's width).
    load: Any
    # All 16 warps call this for every token.
    # It takes (token, its row of the mailbox, shared memory, the weights from `load`, arguments, a row's width).
    finish: Any
    arguments: tuple
    # An FP32 matrix of a few N tiles that x is also multiplied by. The next kernel then starts only once the stores of
    # `begin`'s first warp are in memory, so `begin` must not let it start.
    router: Blocks | None = None


@gluon.jit
def _mainloop(
    steps: gl.tensor, pipe: PipelineState, warp: gl.tensor, plan: SkinnyPlan, BLOCK_BYTES: gl.constexpr
) -> tuple[Registers, PipelineState]:
    n_tile = (warp >> 2) % plan.n_tiles
    k_slice = (warp >> 2) // plan.n_tiles
    block = shared_base() + plan.weights_at + (n_tile * plan.k_slices + k_slice) * BLOCK_BYTES
    places = RingPlaces(
        shared_base() + k_slice * plan.tokens * BLOCK_ROW_BYTES, block, warp & 3, gl.to_tensor(plan.stage_bytes)
    )
    acc = zero_registers(plan.tokens // 2)
    x_barriers = x_barrier(0, plan) if plan.in_flight else None
    return streaming_mainloop(acc, opaque(steps), pipe, places, x_barriers, BLOCK_BYTES, plan.overlaps)


@gluon.jit
def _consume_stages(warp: gl.tensor, tokens: gl.tensor, buffers: SkinnyBuffers, plan: SkinnyPlan) -> None:
    pipe = skinny_pipeline(plan)
    if plan.router_steps > 0:
        acc, pipe = _mainloop(plan.router_steps, pipe, warp, plan, PLAIN_BLOCK_BYTES)
        post_router_partials(acc, warp, tokens, buffers, plan)
    acc = _mainloop(cta_share(plan).steps, pipe, warp, plan, plan.block_bytes)[0]
    send_partials(acc, warp, plan)


@gluon.jit
def _open_barriers(plan: SkinnyPlan) -> None:
    init_pipeline(shared_base() + plan.barriers, plan.stages, 1, 4 * plan.n_tiles * plan.k_slices, True)
    for stage in gl.static_range(plan.stages if plan.in_flight else 0):
        mbarrier_init(x_barrier(stage, plan), 1, True)
    if plan.splits > 1:
        open_inbox(plan)


@gluon.jit
def _follow_with_x(tokens: gl.tensor, buffers: SkinnyBuffers, plan: SkinnyPlan) -> None:
    """Runs the second producer, where the weights run ahead. It then has time to prepare the epilogue's mailbox."""
    x_map = tensor_map("_skinny_kernel")
    if elect_one():
        produce_x(x_map, buffers, plan)
    sync_warp()
    open_mailbox(tokens, buffers, plan)


@gluon.jit
def _epilogue_weights(has_token: gl.tensor, plan: SkinnyPlan, LOAD: gl.constexpr, arguments: gl.tuple) -> Registers:
    """Loads the epilogue's weights.

    A warp calls this as soon as it has registers to spare. Later the loads would wait behind the next kernel's.
    """
    held: Registers = (gl.to_tensor(0),)  # Gluon cannot bring an empty tuple out of a branch
    if LOAD is not None:
        held = LOAD(has_token, arguments, plan.n)
    return held


@gluon.jit(do_not_specialize=["tokens"])
def _skinny_kernel(
    x: tma.tensor_descriptor,  # reached through `tensor_map`
    tokens: gl.tensor,
    buffers: SkinnyBuffers,
    plan: SkinnyPlan,
    BEGIN: gl.constexpr,
    LOAD: gl.constexpr,
    FINISH: gl.constexpr,
    arguments: gl.tuple,
) -> None:
    PRODUCER: gl.constexpr = 4 * plan.n_tiles * plan.k_slices  # the warp after those that multiply; the rest are spare
    gl.static_assert(FINISH is not None or not plan.in_flight, "only an epilogue's output is a mailbox")
    # What `begin` prefetches for a large batch would have left L2 again by the time that the product ends.
    BEGINS_LATE: gl.constexpr = BEGIN is not None and plan.router_steps == 0 and not plan.loads_early
    shared = reserve_shared(plan.shared_bytes)
    warp = warp_index()
    ctas = gl.num_programs(0) * gl.num_programs(1)
    cta = gl.program_id(0) + gl.program_id(1) * gl.num_programs(0)
    if warp == PRODUCER:
        x_map = tensor_map("_skinny_kernel")
        if elect_one():
            _open_barriers(plan)
        if plan.splits > 1 and plan.inbox > 0:
            cluster_arrive()
        bar_arrive(START_BARRIER, 32 * gl.num_warps())
        if elect_one():
            if plan.in_flight:
                produce_weights_ahead(buffers, plan)
            else:
                produce_stages(x_map, buffers, plan)
        sync_warp()
        if BEGINS_LATE:
            bar_arrive(REQUESTED_BARRIER, 32 + 128)
        held = _epilogue_weights(cta < tokens, plan, LOAD, arguments)
    else:
        if plan.splits > 1 and plan.inbox > 0:
            cluster_arrive()
        bar_sync(START_BARRIER, 32 * gl.num_warps())
        if warp < PRODUCER:
            if plan.loads_early:
                held = _epilogue_weights(cta < tokens, plan, LOAD, arguments)
            _consume_stages(warp, tokens, buffers, plan)
            if not plan.loads_early:
                held = _epilogue_weights(cta < tokens, plan, LOAD, arguments)
        else:
            if plan.in_flight and warp == PRODUCER + 1:
                _follow_with_x(tokens, buffers, plan)
            if BEGINS_LATE and warp >= gl.num_warps() - 4:
                bar_sync(REQUESTED_BARRIER, 32 + 128)
            if BEGIN is not None:
                PARTS: gl.constexpr = router_parts(plan.k, plan.router_steps)
                for token in range(cta, tokens if warp >= gl.num_warps() - 4 else 0, ctas):
                    no_unroll()
                    rows = buffers.router_partials + token * PARTS * plan.router_n_tiles * 32
                    BEGIN(token, rows, shared_base() + plan.scratch, arguments, PARTS)
                if plan.router_steps > 0 and warp == gl.num_warps() - 4:
                    launch_dependents()
            held = _epilogue_weights(cta < tokens, plan, LOAD, arguments)
    if plan.splits > 1 and warp >= PRODUCER:  # the others have done this in `send_partials`
        if plan.inbox == 0:
            cluster_arrive()
        cluster_wait()
    store_outputs(warp, tokens, buffers, plan, FINISH is not None)
    if FINISH is not None:
        for token in range(cta, tokens, ctas):
            no_unroll()
            FINISH(token, buffers.out + token * (plan.n // 2), shared_base() + plan.scratch, held, arguments, plan.n)
    keep_shared(shared)


def _launch_skinny(x: torch.Tensor, buffers: SkinnyBuffers, plan: SkinnyPlan, epilogue: Epilogue) -> None:
    boxes = swizzled_boxes(x, plan.box_tokens)
    grid = triton.cdiv(plan.n * plan.parts, BLOCK_N.value * plan.n_tiles), triton.cdiv(len(x), plan.tokens)
    steps = epilogue.begin, epilogue.load, epilogue.finish
    constants = compile_time(plan)._replace(n=plan.n, k=plan.k) if plan.any_shape else compile_time(plan)
    arguments = boxes, len(x), buffers, constants, *steps, epilogue.arguments
    warps = padded(4 * plan.n_tiles * plan.k_slices + 1)
    launch_kernel(_skinny_kernel, grid, *arguments, num_warps=warps, cluster=plan.splits)


def skinny_linear(
    x: torch.Tensor,
    weights: Blocks,
    n: int,
    parts: int,
    tiling: SkinnyTiling,
    prefetch: int = 0,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    words = x.new_empty(len(x), n * parts // 2, dtype=torch.int32)
    plan = plan_skinny(len(x), n, parts, weights, router_n_tiles=0, tiling=tiling, prefetch=prefetch)
    buffers = SkinnyBuffers(weights=weights, out=words, router=weights, router_partials=words, bias=bias)  # no router
    _launch_skinny(x, buffers, plan, Epilogue(begin=None, load=None, finish=None, arguments=()))
    return words.view(torch.bfloat16 if parts == 1 else torch.float32)


def skinny_linear_into(
    epilogue: Epilogue, x: torch.Tensor, weights: Blocks, n: int, tiling: SkinnyTiling, prefetch: int
) -> None:
    router_n_tiles = len(epilogue.router.words) if epilogue.router else 0
    plan = plan_skinny(len(x), n, 1, weights, router_n_tiles, tiling, prefetch)
    # SMs fall free one by one, and the first would take two CTAs each if there were room for them.
    plan = plan._replace(shared_bytes=max(plan.shared_bytes + EPILOGUE_BYTES, MOST_SHARED_BYTES // 2 + 1024))
    router_words = len(x) * router_parts(plan.k, plan.router_steps) * router_n_tiles * BLOCK_N.value // 2
    mailbox = zeroed_scratch(router_words + len(x) * n // 2, x.device)
    buffers = SkinnyBuffers(
        weights=weights, out=mailbox[router_words:], router=epilogue.router or weights, router_partials=mailbox
    )
    _launch_skinny(x, buffers, plan, epilogue)
