"""The four launches and their tiles."""

import torch
from triton import cdiv

from muse_kernels.pipelines.grouping import most_group_tiles
from muse_kernels.pipelines.int4_experts.kernels import (
    down_kernel,
    edge_sorting_kernel,
    gate_up_kernel,
    route_summing_kernel,
)
from muse_kernels.pipelines.launch import Launch, Strides, planned, tile_for


@planned
def _launches(count: int, top_k: int, gate_shape: torch.Size, *strides: Strides) -> tuple[Launch, ...]:
    tokens, route_weights, gate, up, down, gate_scales, up_scales, down_scales = strides
    experts, inner, width, edges = gate_shape[0], gate_shape[1], 2 * gate_shape[2], count * top_k
    rows, channels, columns = tile_for(edges // experts, 16, 64), 64, tile_for(width, 32, 256)
    tiles = most_group_tiles(edges, experts, rows)
    gemm = {"WIDTH": width, "INNER": inner, "EXPERTS": experts, "ROWS": rows, "CHANNELS": channels}
    return (
        Launch(edge_sorting_kernel, (experts,), warps=8, edges=edges, EXPERTS=experts, STEP=tile_for(edges, 256, 2048)),
        Launch(
            gate_up_kernel,
            (tiles, cdiv(inner, channels)),
            **gemm,
            TOP_K=top_k,
            TOKEN_STRIDES=tokens,
            GATE_STRIDES=gate,
            UP_STRIDES=up,
            GATE_SCALE_STRIDES=gate_scales,
            UP_SCALE_STRIDES=up_scales,
            DEPTH=64 if tokens[1] == 1 else 32,  # loads of single elements take a register each
        ),
        Launch(down_kernel, (tiles, cdiv(width, channels)), **gemm, STRIDES=down, SCALE_STRIDES=down_scales, DEPTH=64),
        Launch(
            route_summing_kernel,
            (cdiv(count, 8), cdiv(width, columns)),
            count=count,
            WIDTH=width,
            TOP_K=top_k,
            WEIGHT_STRIDES=route_weights,
            ROWS=8,
            COLUMNS=columns,
        ),
    )


def run_int4_swiglu_experts(
    tokens: torch.Tensor,
    expert_ids: torch.Tensor,
    route_weights: torch.Tensor,
    gate: torch.Tensor,
    up: torch.Tensor,
    down: torch.Tensor,
    gate_scales: torch.Tensor,
    up_scales: torch.Tensor,
    down_scales: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`expert_ids` is contiguous."""
    (count, top_k), (experts, inner, _), width = expert_ids.shape, gate.shape, tokens.shape[1]
    strided = tokens, route_weights, gate, up, down, gate_scales, up_scales, down_scales
    sort, activate, project, combine = _launches(count, top_k, gate.shape, *[own.stride() for own in strided])
    sort(expert_ids, offsets := expert_ids.new_empty(experts + 1), order := expert_ids.new_empty(count * top_k))
    activations = tokens.new_empty(count * top_k, inner)
    activate(tokens, gate, up, gate_scales, up_scales, offsets, order, activations)
    project(activations, down, down_scales, offsets, order, products := tokens.new_empty(count * top_k, width))
    combine(products, route_weights, out := tokens.new_empty(count, width))
    return out, offsets, order
