"""The routed experts of a large batch, in four launches."""

import torch
import triton

from muse_kernels.hopper.compile_time import compile_time, padded
from muse_kernels.hopper.launch import launch_kernel, sm_count
from muse_kernels.hopper.scratch import zeroed_scratch
from muse_kernels.moe.grouped.gemm import grouped_gemm_kernel
from muse_kernels.moe.grouped.permute import SUMMED_CHANNELS, stage_token_kernel, sum_routes_kernel
from muse_kernels.moe.grouped.plan import GROUPED_WARPS, GroupedBuffers, plan_grouped
from muse_kernels.moe.grouped.tiles import (
    MOST_PADDING_ROWS,
    MOST_TILE_ROWS,
    PLACED_ROUTES,
    TILE_WORDS,
    counter_words,
    place_routes_kernel,
)
from muse_kernels.moe.problem import Routes
from muse_kernels.moe.stream.weights import StreamExperts

# These limit one pass. Its buffers must hold the worst case, in which every route is local, with 32-bit offsets.
MOST_GROUPED_TOKENS, MOST_BUFFER_VALUES = 16384, 2**31 - 1
MOST_TOKENS_READ_ONCE = 1024  # up to here few experts have a second tile, so their weights need not stay in L2
NORMED_WARP_CHANNELS = 1024  # A warp has registers for this much of a row.


def _launch_grouped(x: torch.Tensor, routes: Routes, weights: StreamExperts, out: torch.Tensor) -> None:
    tokens, hidden = x.shape
    top_k = routes.ids.shape[1]
    experts = len(weights.down.packed)
    count = tokens * top_k
    plan = plan_grouped(weights, evict_first=tokens <= MOST_TOKENS_READ_ONCE)
    most_rows = count + experts * MOST_PADDING_ROWS
    rows = torch.empty_like(routes.ids)
    staged = x.new_empty(tokens, plan.padded_hidden)
    counters = zeroed_scratch(counter_words(experts), x.device)
    buffers = GroupedBuffers(
        gate_up=weights.gate_up,
        down=weights.down,
        x=staged,
        row_tokens=rows.new_empty(most_rows),
        tile_table=rows.new_empty(experts + count // MOST_TILE_ROWS.value, TILE_WORDS.value),
        h=x.new_empty(most_rows, weights.inner),
        y=x.new_empty(most_rows, hidden),
        counters=counters,
    )
    sizes = experts, top_k, hidden
    launch_kernel(stage_token_kernel, (tokens,), x, routes.ids, counters, rows, staged, *sizes, plan.padded_hidden)

    tables = buffers.row_tokens, buffers.tile_table
    programs = triton.cdiv(count, PLACED_ROUTES.value)
    launch_kernel(place_routes_kernel, (programs,), routes.ids, rows, counters, *tables, count, experts, top_k)

    options = {"num_warps": GROUPED_WARPS.value, "maxnreg": 168}
    launch_kernel(grouped_gemm_kernel, (sm_count(x.device),), buffers, compile_time(plan), **options)

    gain, norm_width = weights.norm
    channels = padded(hidden) if norm_width else SUMMED_CHANNELS
    grid = (tokens, triton.cdiv(hidden, channels))
    warps = max(channels // NORMED_WARP_CHANNELS, 4)
    summed = buffers.y, rows, routes.weights, gain, counters, out
    launch_kernel(sum_routes_kernel, grid, *summed, *sizes, channels, norm_width, num_warps=warps)


def grouped_experts(x: torch.Tensor, routes: Routes, weights: StreamExperts) -> torch.Tensor:
    most_routes = MOST_BUFFER_VALUES // max(x.shape[1], weights.inner) - len(weights.down.packed) * MOST_PADDING_ROWS
    out = torch.empty_like(x)
    pass_tokens = min(MOST_GROUPED_TOKENS, padded(most_routes // routes.ids.shape[1] + 1) // 2)
    for first in range(0, len(x), pass_tokens):
        part = slice(first, first + pass_tokens)
        _launch_grouped(x[part], Routes(routes.ids[part], routes.weights[part]), weights, out[part])
    return out
