"""The routed experts of a large batch, in four launches."""

import torch
import triton

from muse_kernels.hopper.compile_time import compile_time, padded
from muse_kernels.hopper.launch import launch_kernel, sm_count
from muse_kernels.hopper.scratch import zeroed_scratch
from muse_kernels.moe.grouped.gemm import grouped_gemm_kernel
from muse_kernels.moe.grouped.permute import RANKED_ROUTES, gather_kernel, rank_kernel, unpermute_kernel
from muse_kernels.moe.grouped.plan import GROUPED_WARPS, GroupedBuffers, plan_grouped
from muse_kernels.moe.grouped.tiles import BANK_COUNTERS, MOST_PADDING_ROWS
from muse_kernels.moe.problem import Routes
from muse_kernels.moe.stream.kernel import StreamExperts

# In one pass. The buffers must hold the worst case, in which every route is local, and their offsets are 32-bit.
MOST_GROUPED_TOKENS = 16384
MOST_TOKENS_READ_ONCE = 1024  # up to here few experts have a second tile, so their weights need not stay in L2


def _launch_grouped(x: torch.Tensor, routes: Routes, weights: StreamExperts, out: torch.Tensor) -> None:
    (tokens, hidden), top_k, inner, experts = x.shape, routes.ids.shape[1], weights.inner, len(weights.down.packed)
    most_rows = tokens * top_k + experts * MOST_PADDING_ROWS
    plan = plan_grouped(hidden, inner, experts, weights.scale_bytes, weights.swiglu, tokens <= MOST_TOKENS_READ_ONCE)
    counters = zeroed_scratch(padded(plan.banks) * BANK_COUNTERS.value, x.device)
    ranks, rows = torch.empty_like(routes.ids), torch.empty_like(routes.ids)
    gathered, h = x.new_empty(most_rows, plan.padded_hidden), x.new_empty(most_rows, inner)
    buffers = GroupedBuffers(gate_up=weights.gate_up, down=weights.down, x=gathered, h=h, counters=counters)
    sizes = top_k, hidden, plan.padded_hidden, plan.banks

    programs = triton.cdiv(tokens * top_k, RANKED_ROUTES.value)
    launch_kernel(rank_kernel, (programs,), routes.ids, ranks, counters, tokens * top_k, experts)
    launch_kernel(gather_kernel, (tokens,), x, routes.ids, ranks, counters, rows, gathered, *sizes)
    launch_kernel(
        grouped_gemm_kernel,
        (sm_count(x.device),),
        buffers,
        compile_time(plan),
        num_warps=GROUPED_WARPS.value,
        maxnreg=168,
    )
    gain, norm_width = weights.norm
    launch_kernel(unpermute_kernel, (tokens,), gathered, rows, routes.weights, gain, counters, out, *sizes, norm_width)


def grouped_experts(x: torch.Tensor, routes: Routes, weights: StreamExperts) -> torch.Tensor:
    out = torch.empty_like(x)
    for first in range(0, len(x), MOST_GROUPED_TOKENS):
        part = slice(first, first + MOST_GROUPED_TOKENS)
        _launch_grouped(x[part], Routes(routes.ids[part], routes.weights[part]), weights, out[part])
    return out
