"""Four launches: the sort, two grouped GEMMs that decode their weights as the MMA's rows, and each token's sum."""

import triton
import triton.language as tl

from muse_kernels.hopper.launch import grid_dependency_sync
from muse_kernels.pipelines.grouping import group_by_key, group_tile
from muse_kernels.pipelines.int4 import int4_values
from muse_kernels.pipelines.tiles import as_bf16, load_tile, silu, store_tile, tile_range

SCALE_GROUP = tl.constexpr(32)


@triton.jit
def edge_sorting_kernel(
    expert_ids: tl.tensor,
    offsets: tl.tensor,
    order: tl.tensor,
    edges: tl.tensor,
    EXPERTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    grid_dependency_sync()
    group_by_key(expert_ids, edges, tl.program_id(0), offsets, order, EXPERTS, 1, STEP)


@triton.jit
def _decoded(
    packed: tl.tensor,
    scales: tl.tensor,
    expert: tl.tensor,
    channel: tl.tensor,
    step: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    STRIDES: tl.constexpr,
    SCALE_STRIDES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """BF16 `[channels, DEPTH]`."""
    GROUPS: tl.constexpr = DEPTH // SCALE_GROUP
    byte, group = tile_range(step, DEPTH // 2), tile_range(step, GROUPS)
    packed, scales = packed + expert.to(tl.int64) * STRIDES[0], scales + expert.to(tl.int64) * SCALE_STRIDES[0]
    codes = int4_values(load_tile(packed, channel, byte, channel < N, byte < K // 2, STRIDES[1], STRIDES[2]))
    factors = load_tile(
        scales, channel, group, channel < N, group < K // SCALE_GROUP, SCALE_STRIDES[1], SCALE_STRIDES[2]
    )
    weights = codes.reshape(channel.shape[0], GROUPS, SCALE_GROUP) * factors[:, :, None]
    return weights.reshape(channel.shape[0], DEPTH).to(tl.bfloat16)


@triton.jit
def gate_up_kernel(
    tokens: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    gate_scales: tl.tensor,
    up_scales: tl.tensor,
    offsets: tl.tensor,
    order: tl.tensor,
    activations: tl.tensor,
    WIDTH: tl.constexpr,
    INNER: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    TOKEN_STRIDES: tl.constexpr,
    GATE_STRIDES: tl.constexpr,
    UP_STRIDES: tl.constexpr,
    GATE_SCALE_STRIDES: tl.constexpr,
    UP_SCALE_STRIDES: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`activations` is `[edges, INNER]`, in the sorted order."""
    channel = tile_range(tl.program_id(1), CHANNELS)
    grid_dependency_sync()
    expert, place, has_place = group_tile(offsets, tl.program_id(0), EXPERTS, ROWS)
    if expert < EXPERTS:
        token = tl.load(order + place, has_place, 0) // TOP_K
        gates, ups = tl.zeros([CHANNELS, ROWS], tl.float32), tl.zeros([CHANNELS, ROWS], tl.float32)
        for step in range((WIDTH + DEPTH - 1) // DEPTH):
            k = tile_range(step, DEPTH)
            x = load_tile(tokens, k, token, k < WIDTH, has_place, TOKEN_STRIDES[1], TOKEN_STRIDES[0])
            weights = _decoded(
                gate, gate_scales, expert, channel, step, INNER, WIDTH, GATE_STRIDES, GATE_SCALE_STRIDES, DEPTH
            )
            gates = tl.dot(weights, x, gates)
            weights = _decoded(up, up_scales, expert, channel, step, INNER, WIDTH, UP_STRIDES, UP_SCALE_STRIDES, DEPTH)
            ups = tl.dot(weights, x, ups)
        store_tile(activations, place, channel, has_place, (silu(as_bf16(gates)) * as_bf16(ups)).T, INNER)


@triton.jit
def down_kernel(
    activations: tl.tensor,
    down: tl.tensor,
    down_scales: tl.tensor,
    offsets: tl.tensor,
    order: tl.tensor,
    products: tl.tensor,
    WIDTH: tl.constexpr,
    INNER: tl.constexpr,
    EXPERTS: tl.constexpr,
    STRIDES: tl.constexpr,
    SCALE_STRIDES: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`products` is `[edges, WIDTH]`, in the edges' own order."""
    channel = tile_range(tl.program_id(1), CHANNELS)
    grid_dependency_sync()
    expert, place, has_place = group_tile(offsets, tl.program_id(0), EXPERTS, ROWS)
    if expert < EXPERTS:
        total = tl.zeros([CHANNELS, ROWS], tl.float32)
        for step in range((INNER + DEPTH - 1) // DEPTH):
            k = tile_range(step, DEPTH)
            weights = _decoded(down, down_scales, expert, channel, step, WIDTH, INNER, STRIDES, SCALE_STRIDES, DEPTH)
            total = tl.dot(weights, load_tile(activations, k, place, k < INNER, has_place, 1, INNER), total)
        store_tile(products, tl.load(order + place, has_place, 0), channel, has_place, total.T, WIDTH)


@triton.jit
def route_summing_kernel(
    products: tl.tensor,
    route_weights: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    WEIGHT_STRIDES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, column = tile_range(tl.program_id(0), ROWS).to(tl.int64), tile_range(tl.program_id(1), COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    grid_dependency_sync()
    for route in tl.static_range(TOP_K):
        weight = tl.load(route_weights + token * WEIGHT_STRIDES[0] + route * WEIGHT_STRIDES[1], token < count, 0.0)
        total += weight[:, None] * load_tile(
            products, token * TOP_K + route, column, token < count, column < WIDTH, WIDTH, 1
        )
    store_tile(out, token, column, token < count, total, WIDTH)
