"""What is fetched into L2 at the start, while the routing is worked out and memory would be idle."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.launch import H200_SMS
from muse_kernels.hopper.memory import prefetch_l2, prefetch_l2_bulk
from muse_kernels.hopper.threads import thread_index
from muse_kernels.moe.layout import TILE_N, n_tile_bytes
from muse_kernels.moe.stream.plan import CONSUMER_THREADS, FINISHED, PIECES, StreamBuffers, StreamPlan

CTAS = gl.constexpr(H200_SMS)  # This is a constant, since dividing takes time. Further CTAs fetch nothing.


@gluon.jit
def prefetch_inputs(buffers: StreamBuffers, plan: StreamPlan) -> None:
    """Prefetches x and the counters. Once the rings are filling, a load has microseconds of weights ahead of it."""
    LINES: gl.constexpr = plan.hidden // 64
    token = gl.program_id(0) + thread_index() // LINES * gl.num_programs(0)
    prefetch_l2(buffers.x + (token * plan.hidden + thread_index() % LINES * 64), token < buffers.tokens)
    line = gl.program_id(0) * 32
    prefetch_l2(buffers.counters + line, (thread_index() == 0) & (line < FINISHED + plan.experts * PIECES))


@gluon.jit
def prefetch_guessed_expert(buffers: StreamBuffers, plan: StreamPlan) -> None:
    """Prefetches a little of every expert before the ids have arrived. It pays where many experts have a route."""
    if plan.guessed_bytes and plan.banks == 1 and not plan.are_routes_ready:
        STORED_ROWS: gl.constexpr = plan.up_rows // plan.inner * (plan.inner - plan.lead)
        SIZE: gl.constexpr = STORED_ROWS // TILE_N * n_tile_bytes(plan.padded_hidden, plan.form.scale_bytes)
        PITCH: gl.constexpr = SIZE // 128 // (CTAS // plan.experts + 1) * 128  # so that several SMs gain by it
        expert = gl.program_id(0) % plan.experts
        start = gl.program_id(0) // plan.experts * PITCH
        fetches = (thread_index() == CONSUMER_THREADS - 32) & (start + plan.guessed_bytes <= SIZE)
        if plan.experts * SIZE >= 2**31:
            expert = expert.to(gl.int64)
        prefetch_l2_bulk(buffers.gate_up.packed + (expert * SIZE + start), plan.guessed_bytes, fetches)
