"""The launches and their tiles."""

from typing import Any, NamedTuple

import torch
from triton import cdiv

from muse_kernels.pipelines.grouping import most_group_tiles
from muse_kernels.pipelines.heuristics import ProductTiling, int4_experts_tilings, route_summing_tiling, sorting_run
from muse_kernels.pipelines.int4_experts.kernels import (
    SCALE_GROUP,
    down_kernel,
    edge_sorting_kernel,
    gate_up_kernel,
    route_summing_kernel,
    tile_table_kernel,
    widening_kernel,
)
from muse_kernels.pipelines.int4_product.kernel import fits_product, product_launch
from muse_kernels.pipelines.int4_product.plan import TABLE_WORDS
from muse_kernels.pipelines.plan import Buffer, Launch, Plan, Steps, Strides, planned, tile_for
from muse_kernels.pipelines.tiles import COPIED_ROWS, has_aligned_rows, is_worth_aligning, start_aligned

# Decoding once pays from this many edges for each expert, if the products take longer than the host does to launch.
LEAST_WIDENED_EDGES, LEAST_WIDENED_PRODUCTS = 256, 1 << 32


class Routing(NamedTuple):
    """The sizes, and the strides of each input."""

    token_count: int
    top_k: int
    experts: int
    inner: int
    width: int
    tokens: Strides
    route_weights: Strides
    gate: Strides
    up: Strides
    down: Strides
    gate_scales: Strides
    up_scales: Strides
    down_scales: Strides

    @property
    def edges(self) -> int:
        return self.token_count * self.top_k

    @property
    def copies_tokens(self) -> bool:
        return is_worth_aligning(self.token_count, self.width, self.tokens)

    def fits_products(self) -> bool:
        are_alike = (self.gate, self.gate_scales) == (self.up, self.up_scales)
        are_aligned = fits_product(self.width, self.gate) and fits_product(self.inner, self.down)
        return are_alike and are_aligned and has_aligned_rows(self.width, self.tokens)


def _widening_launch(sizes: Routing) -> Launch:
    inner, width, channels, depth = sizes.inner, sizes.width, 8, 512
    tiles = max(cdiv(inner, channels) * cdiv(width, depth), cdiv(width, channels) * cdiv(inner, depth))
    return Launch(
        widening_kernel,
        (tiles, sizes.experts),
        WIDTH=width,
        INNER=inner,
        GATE_STRIDES=sizes.gate,
        UP_STRIDES=sizes.up,
        DOWN_STRIDES=sizes.down,
        GATE_SCALE_STRIDES=sizes.gate_scales,
        UP_SCALE_STRIDES=sizes.up_scales,
        DOWN_SCALE_STRIDES=sizes.down_scales,
        CHANNELS=channels,
        DEPTH=depth,
    )


def _plain_expert_steps(sizes: Routing) -> Steps:
    """They leave `products` in the edges' own order."""
    experts, inner, width, edges = sizes.experts, sizes.inner, sizes.width, sizes.edges
    widens = edges >= LEAST_WIDENED_EDGES * experts and edges * inner * width >= LEAST_WIDENED_PRODUCTS
    rows, down_channels = (128, 128) if widens else (tile_for(edges // experts, 16, 64), 64)
    tiles, depth = most_group_tiles(edges, experts, rows), 128 if rows <= 32 and min(width, inner) >= 512 else 64
    token_strides = (width, 1) if sizes.copies_tokens else sizes.tokens
    gemm: dict[str, Any] = {"WIDTH": width, "INNER": inner, "EXPERTS": experts, "ROWS": rows}
    wide: dict[str, Any] = {name: f"wide_{name}" for name in ("gate", "up", "down") if widens}
    gate_up = Launch(
        gate_up_kernel,
        (tiles, cdiv(inner, 64)),
        **gemm,
        **wide,
        tokens="aligned_tokens" if sizes.copies_tokens else "tokens",
        TOP_K=sizes.top_k,
        TOKEN_STRIDES=token_strides,
        GATE_STRIDES=sizes.gate,
        UP_STRIDES=sizes.up,
        GATE_SCALE_STRIDES=sizes.gate_scales,
        UP_SCALE_STRIDES=sizes.up_scales,
        CHANNELS=64,
        DEPTH=depth if token_strides[1] == 1 else 32,  # loads of single elements take a register each
    )
    down = Launch(
        down_kernel,
        (tiles, cdiv(width, down_channels)),
        **gemm,
        **wide,
        STRIDES=sizes.down,
        SCALE_STRIDES=sizes.down_scales,
        CHANNELS=down_channels,
        DEPTH=depth,
    )
    scratch = {name: Buffer((experts, inner * width)) for name in wide.values()}
    return scratch, [_widening_launch(sizes), gate_up, down] if widens else [gate_up, down]


def _tuned_expert_steps(sizes: Routing, first: ProductTiling, second: ProductTiling) -> Steps:
    """They leave `products` in the sorted order. Both tilings have the same height."""
    tiles, group = most_group_tiles(sizes.edges, sizes.experts, first.height), SCALE_GROUP.value
    list_tiles = Launch(tile_table_kernel, (tiles,), warps=1, EXPERTS=sizes.experts, ROWS=first.height)
    gate_up = product_launch(
        first,
        tiles,
        sizes.inner,
        sizes.width,
        group,
        sizes.gate,
        sizes.gate_scales,
        x_stride=sizes.tokens[0],
        top_k=sizes.top_k,
        x="tokens",
        packed="gate",
        scales="gate_scales",
        up="up",
        up_scales="up_scales",
        order="order",
        table="table",
        out="activations",
        rows=sizes.edges,
    )
    down = product_launch(
        second,
        tiles,
        sizes.width,
        sizes.inner,
        group,
        sizes.down,
        sizes.down_scales,
        x_stride=sizes.inner,
        x="activations",
        packed="down",
        scales="down_scales",
        table="table",
        out="products",
        rows=sizes.edges,
    )
    scratch = {"inverse": Buffer((sizes.edges,), torch.int32), "table": Buffer((tiles, TABLE_WORDS.value), torch.int32)}
    return scratch, [list_tiles, gate_up, down]


@planned
def _plan(count: int, top_k: int, gate_shape: torch.Size, starts_aligned: bool, *strides: Strides) -> Plan:
    experts, inner, width, edges = gate_shape[0], gate_shape[1], 2 * gate_shape[2], count * top_k
    sizes = Routing(count, top_k, experts, inner, width, *strides)
    tilings = starts_aligned and sizes.fits_products() and int4_experts_tilings(edges, experts, width)
    scratch, multiply = _tuned_expert_steps(sizes, *tilings) if tilings else _plain_expert_steps(sizes)
    copied = count if sizes.copies_tokens else 0
    run, summing = sorting_run(edges, experts), route_summing_tiling(width)
    shared: dict[str, Any] = {"count": count, "WIDTH": width, "TOP_K": top_k, "inverse": "inverse" if tilings else None}
    sort = Launch(
        edge_sorting_kernel,
        (experts + cdiv(copied, COPIED_ROWS.value),),
        warps=8,
        **shared,
        EXPERTS=experts,
        TOKEN_STRIDES=sizes.tokens,
        STEP=tile_for(edges, 256, 4096 if run == 1 else 8192),
        RUN=run,
    )
    add = Launch(
        route_summing_kernel,
        summing.grid(count, width),
        **shared,
        WEIGHT_STRIDES=sizes.route_weights,
        ROWS=summing.rows,
        COLUMNS=summing.columns,
    )
    scratch |= {
        "aligned_tokens": Buffer((copied, width)),
        "activations": Buffer((edges, inner)),
        "products": Buffer((edges, width)),
    }
    outputs = {
        "out": Buffer((count, width)),
        "offsets": Buffer((experts + 1,), torch.int32),
        "order": Buffer((edges,), torch.int32),
    }
    inputs = "expert_ids", "tokens", "route_weights", "gate", "up", "down", "gate_scales", "up_scales", "down_scales"
    return Plan(inputs, outputs, scratch, [sort, *multiply, add])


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
    starts_aligned = start_aligned(tokens, gate, up, down)
    return _plan(*expert_ids.shape, gate.shape, starts_aligned, *[tensor.stride() for tensor in strided])(
        expert_ids, *strided
    )
