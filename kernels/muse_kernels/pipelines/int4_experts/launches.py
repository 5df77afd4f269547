"""The launches and their tiles."""

from typing import Any

import torch
from triton import cdiv

from muse_kernels.pipelines.grouping import most_group_tiles
from muse_kernels.pipelines.int4_experts.kernels import (
    down_kernel,
    edge_sorting_kernel,
    gate_up_kernel,
    route_summing_kernel,
    widening_kernel,
)
from muse_kernels.pipelines.plan import Buffer, Launch, Plan, Strides, planned, tile_for
from muse_kernels.pipelines.tiles import COPIED_ROWS, is_worth_aligning

# Decoding once pays from this many edges for each expert, if the products take longer than the host does to launch.
LEAST_WIDENED_EDGES, LEAST_WIDENED_PRODUCTS = 256, 1 << 32


def _widening_launch(experts: int, inner: int, width: int, strides: tuple[Strides, ...]) -> Launch:
    (gate, up, down, gate_scales, up_scales, down_scales), channels, depth = strides, 8, 512
    tiles = max(cdiv(inner, channels) * cdiv(width, depth), cdiv(width, channels) * cdiv(inner, depth))
    return Launch(
        widening_kernel,
        (tiles, experts),
        WIDTH=width,
        INNER=inner,
        GATE_STRIDES=gate,
        UP_STRIDES=up,
        DOWN_STRIDES=down,
        GATE_SCALE_STRIDES=gate_scales,
        UP_SCALE_STRIDES=up_scales,
        DOWN_SCALE_STRIDES=down_scales,
        CHANNELS=channels,
        DEPTH=depth,
    )


@planned
def _plan(count: int, top_k: int, gate_shape: torch.Size, *strides: Strides) -> Plan:
    tokens, route_weights, gate, up, down, gate_scales, up_scales, down_scales = strides
    experts, inner, width, edges = gate_shape[0], gate_shape[1], 2 * gate_shape[2], count * top_k
    aligns = is_worth_aligning(count, width, tokens)
    widens = edges >= LEAST_WIDENED_EDGES * experts and edges * inner * width >= LEAST_WIDENED_PRODUCTS
    rows, down_channels = (128, 128) if widens else (tile_for(edges // experts, 16, 64), 64)
    tiles, columns = most_group_tiles(edges, experts, rows), tile_for(width, 32, 256)
    depth = 128 if rows <= 32 and min(width, inner) >= 512 else 64
    gemm: dict[str, Any] = {"WIDTH": width, "INNER": inner, "EXPERTS": experts, "ROWS": rows}
    wide: dict[str, Any] = {name: f"wide_{name}" for name in ("gate", "up", "down") if widens}
    scratch = {name: Buffer((experts, inner * width)) for name in wide.values()} | {
        "aligned_tokens": Buffer((count if aligns else 0, width)),
        "activations": Buffer((edges, inner)),
        "products": Buffer((edges, width)),
    }
    outputs = {
        "out": Buffer((count, width)),
        "offsets": Buffer((experts + 1,), torch.int32),
        "order": Buffer((edges,), torch.int32),
    }
    launches = (
        Launch(
            edge_sorting_kernel,
            (experts + (cdiv(count, COPIED_ROWS.value) if aligns else 0),),
            warps=8,
            count=count,
            WIDTH=width,
            EXPERTS=experts,
            TOP_K=top_k,
            TOKEN_STRIDES=tokens,
            STEP=tile_for(edges, 256, 4096),
        ),
        *([_widening_launch(experts, inner, width, strides[2:])] if widens else []),
        Launch(
            gate_up_kernel,
            (tiles, cdiv(inner, 64)),
            **gemm,
            **wide,
            tokens="aligned_tokens" if aligns else "tokens",
            TOP_K=top_k,
            TOKEN_STRIDES=(width, 1) if aligns else tokens,
            GATE_STRIDES=gate,
            UP_STRIDES=up,
            GATE_SCALE_STRIDES=gate_scales,
            UP_SCALE_STRIDES=up_scales,
            CHANNELS=64,
            DEPTH=depth if aligns or tokens[1] == 1 else 32,  # loads of single elements take a register each
        ),
        Launch(
            down_kernel,
            (tiles, cdiv(width, down_channels)),
            **gemm,
            **wide,
            STRIDES=down,
            SCALE_STRIDES=down_scales,
            CHANNELS=down_channels,
            DEPTH=depth,
        ),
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
    inputs = "expert_ids", "tokens", "route_weights", "gate", "up", "down", "gate_scales", "up_scales", "down_scales"
    return Plan(inputs, outputs, scratch, launches)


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
) -> tuple[torch.Tensor, ...]:
    """`expert_ids` is contiguous."""
    strided = tokens, route_weights, gate, up, down, gate_scales, up_scales, down_scales
    return _plan(*expert_ids.shape, gate.shape, *[own.stride() for own in strided])(expert_ids, *strided)
