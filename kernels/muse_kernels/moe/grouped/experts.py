"""The routed experts of a large batch, in five launches. No CTA waits for another."""

import torch
import triton

from muse_kernels.hopper.compile_time import compile_time
from muse_kernels.hopper.launch import LAUNCH_OPTIONS, sm_count
from muse_kernels.hopper.scratch import zeroed_scratch
from muse_kernels.hopper.tables import tiling_for
from muse_kernels.moe.grouped.gemm import GroupedBuffers, GroupedTiling, grouped_gemm_kernel, plan_grouped
from muse_kernels.moe.grouped.permute import RANKED_ROUTES, gather_kernel, rank_kernel, unpermute_kernel
from muse_kernels.moe.grouped.tiles import GROUPED_COUNTERS, ROW_MULTIPLE
from muse_kernels.moe.problem import Routes
from muse_kernels.moe.stream.kernel import StreamExperts

# In one pass. The buffers must hold the worst case, in which every route is local, and their offsets are 32-bit.
MOST_GROUPED_TOKENS = 16384
# the most tokens that a tiling serves -> the tiling
GROUPED_TILINGS = {1024: GroupedTiling(tile=64, warps=16)}
LARGE_GROUPED_TILING = GroupedTiling(tile=128, warps=8)


def _launch_grouped(
    x: torch.Tensor, routes: Routes, weights: StreamExperts, out: torch.Tensor, tiling: GroupedTiling
) -> None:
    (tokens, hidden), top_k, inner, experts = x.shape, routes.ids.shape[1], weights.inner, len(weights.down.bands)
    most_rows = tokens * top_k + experts * ROW_MULTIPLE.value
    counters = zeroed_scratch(GROUPED_COUNTERS.value, x.device)
    ranks, rows = torch.empty_like(routes.ids), torch.empty_like(routes.ids)
    gathered, h = x.new_empty(most_rows, hidden), x.new_empty(most_rows, inner)
    y = gathered  # which nothing reads after the first GEMM

    programs = triton.cdiv(tokens * top_k, RANKED_ROUTES.value)
    rank_kernel[(programs,)](routes.ids, ranks, counters, tokens * top_k, experts, **LAUNCH_OPTIONS)
    gather_kernel[(tokens,)](
        x, routes.ids, ranks, counters, rows, gathered, top_k, hidden, tiling.tile, num_warps=4, **LAUNCH_OPTIONS
    )
    for buffers, n, k in (
        (GroupedBuffers(weights.gate_up, gathered, h, counters), 2 * inner, hidden),
        (GroupedBuffers(weights.down, h, y, counters), hidden, inner),
    ):
        plan = plan_grouped(n, k, buffers.target is h, weights.scale_bytes, tiling)
        registers = 65536 // (32 * (tiling.warps + 4) * tiling.ctas_per_sm) // 8 * 8
        grouped_gemm_kernel[(sm_count(x.device) * tiling.ctas_per_sm,)](
            buffers, compile_time(plan), num_warps=tiling.warps, maxnreg=registers, **LAUNCH_OPTIONS
        )
    unpermute_kernel[(tokens,)](
        y, rows, routes.weights, weights.norm.gain, counters, out, top_k, hidden, weights.norm.width, **LAUNCH_OPTIONS
    )


def grouped_experts(x: torch.Tensor, routes: Routes, weights: StreamExperts) -> torch.Tensor:
    out = torch.empty_like(x)
    for first in range(0, len(x), MOST_GROUPED_TOKENS):
        part = slice(first, first + MOST_GROUPED_TOKENS)
        tiling = tiling_for(len(x[part]), GROUPED_TILINGS, LARGE_GROUPED_TILING)
        _launch_grouped(x[part], Routes(routes.ids[part], routes.weights[part]), weights, out[part], tiling)
    return out
