"""The steps between a layer's products for more tokens than an epilogue takes.

On one rank of eight, a third of the tokens have no local expert. Nothing reads their pooled rows, so the router runs
first and the pooler leaves them out.
"""

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import padded
from muse_kernels.hopper.launch import grid_dependency_sync, launch_kernel
from muse_kernels.hopper.scratch import zeroed_scratch
from muse_kernels.layer.boundary import BRANCH_EPSILON, STREAM_EPSILON, Boundary
from muse_kernels.layer.heuristics import POOLER_TILING, prefill_router_tiling
from muse_kernels.layer.routing import EXPERT_INPUT_EPSILON, Routing, _choose_experts
from muse_kernels.moe.problem import Routes
from muse_kernels.projections.gemm.kernel import packed_gemm
from muse_kernels.projections.heuristics import PREFETCH_BYTES
from muse_kernels.projections.linear import LinearWeight
from muse_kernels.projections.skinny.kernel import skinny_linear

COPIED_CHANNELS = tl.constexpr(4096)  # A warp copies this many at a time.


@gluon.jit
def _prefill_boundary_kernel(
    stream: gl.tensor,
    branch: gl.tensor,
    weights: Boundary,
    next_input: gl.tensor,
    next_stream: gl.tensor,
    HIDDEN: gl.constexpr,
) -> None:
    """The stream is not read again before it would have left L2, and must not push the weights out of L1."""
    channel = gl.arange(0, HIDDEN, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
    offset = gl.program_id(0).to(gl.int64) * HIDDEN + channel
    grid_dependency_sync()
    carried = gl.load(stream + offset, eviction_policy="evict_first")
    update = gl.load(branch + offset, eviction_policy="evict_first").to(gl.float32)
    update *= 1 + gl.load(weights.post_norm + channel).to(gl.float32)
    update *= gl.rsqrt(gl.sum(update * update, 0) / HIDDEN + BRANCH_EPSILON)
    mixed = gl.load(weights.alpha + channel) * carried + gl.load(weights.beta + channel) * update
    gl.store(next_stream + offset, mixed, eviction_policy="evict_first")
    mixed *= gl.rsqrt(gl.sum(mixed * mixed, 0) / HIDDEN + STREAM_EPSILON)
    gl.store(next_input + offset, mixed * (1 + gl.load(weights.pre_norm + channel).to(gl.float32)))


def prefill_residual_norm(
    stream: torch.Tensor, branch: torch.Tensor, weights: Boundary
) -> tuple[torch.Tensor, torch.Tensor]:
    """Does what `residual_norm` does, for many tokens whose width is a power of two."""
    next_input = torch.empty_like(branch)
    next_stream = torch.empty_like(stream)
    tokens, hidden = stream.shape
    tensors = stream, branch, weights, next_input, next_stream
    launch_kernel(_prefill_boundary_kernel, (tokens,), *tensors, hidden, num_warps=16)
    return next_input, next_stream


@triton.jit
def _select_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    local_start: tl.tensor,
    ids: tl.tensor,
    routes: Routes,
    h: tl.tensor,
    selected: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    LOCAL_EXPERTS: tl.constexpr,
    top_k: tl.tensor,
    HIDDEN: tl.constexpr,
) -> None:
    """Routes a token, and copies it to the next row of `selected` if a route is local. `rows` gets that row, or -1.

    The order varies from run to run, but no result depends on it.
    """
    _choose_experts(logits, bias, local_start, ids, routes, EXPERTS, top_k)
    tl.debug_barrier()
    token = tl.program_id(0)
    place = tl.arange(0, 32)
    row = -1
    if tl.min(tl.load(routes.ids + token * top_k + place, place < top_k, EXPERTS)) < LOCAL_EXPERTS:
        row = tl.atomic_add(count, 1, sem="relaxed")
        for first in tl.static_range(0, HIDDEN, COPIED_CHANNELS):
            channel = first + tl.arange(0, COPIED_CHANNELS)
            values = tl.load(h + token.to(tl.int64) * HIDDEN + channel, channel < HIDDEN, eviction_policy="evict_first")
            tl.store(selected + row.to(tl.int64) * HIDDEN + channel, values, channel < HIDDEN)
    tl.store(rows + token, row)


@triton.jit
def _spread_kernel(
    pooled: tl.tensor, rows: tl.tensor, gain: tl.tensor, count: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Stores a token's input to the experts, which is its normalised pooled row, or zeros. Also zeroes the count."""
    token = tl.program_id(0).to(tl.int64)
    channel = tl.arange(0, padded(WIDTH))
    gains = tl.load(gain + channel, channel < WIDTH, 0.0)
    grid_dependency_sync()
    tl.store(count, 0, token == 0)
    row = tl.load(rows + token).to(tl.int64)
    values = tl.load(pooled + row * WIDTH + channel, (row >= 0) & (channel < WIDTH), 0.0).to(tl.float32)
    factor = tl.rsqrt(tl.sum(values * values) / WIDTH + EXPERT_INPUT_EPSILON)
    tl.store(x + token * WIDTH + channel, values * factor * gains, channel < WIDTH)


def prefill_logits(h: torch.Tensor, router: LinearWeight) -> torch.Tensor:
    assert router.blocks
    experts, parts, _ = router.rows.shape
    return skinny_linear(h, router.blocks, experts, parts, prefill_router_tiling(len(h)), PREFETCH_BYTES)


def route_then_pool(
    h: torch.Tensor,
    router: LinearWeight,
    pooler: LinearWeight,
    routing: Routing,
    local_start: torch.Tensor,
    local_experts: int,
    top_k: int,
) -> tuple[torch.Tensor, Routes]:
    """Returns the experts' input, and the routes with ids counted from `local_start`."""
    assert pooler.blocks
    tokens, hidden = h.shape
    experts, width = len(router.rows), len(pooler.rows)
    logits = prefill_logits(h, router)

    ids = local_start.new_empty(tokens, top_k)
    rows = local_start.new_empty(tokens)
    routes = Routes(torch.empty_like(ids), logits.new_empty(tokens, top_k))
    selected = torch.empty_like(h)
    count = zeroed_scratch(1, h.device)
    x = h.new_empty(tokens, width)
    tensors = logits, routing.bias, local_start, ids, routes, h, selected, rows, count
    launch_kernel(_select_kernel, (tokens,), *tensors, experts, local_experts, top_k, hidden, num_warps=1)
    pooled = packed_gemm(selected, pooler.blocks, width, POOLER_TILING, used_rows=count)
    launch_kernel(_spread_kernel, (tokens,), pooled, rows, routing.input_gain, count, x, width, num_warps=8)
    return x, routes
