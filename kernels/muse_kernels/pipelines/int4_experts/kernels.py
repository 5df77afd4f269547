"""Four launches: the sort, two grouped GEMMs with the weights as the MMA's rows, and each token's sum.

The GEMMs decode their weights as they go. Where an expert has so many edges that they would do so several times, a
fifth launch decodes them once instead. Wide, aligned experts take `int4_product` in place of these GEMMs.
"""

import triton
import triton.language as tl

from muse_kernels.hopper.launch import grid_dependency_sync
from muse_kernels.pipelines.grouping import group_span, group_tile, list_edges, store_offsets
from muse_kernels.pipelines.int4 import int4_values
from muse_kernels.pipelines.tiles import as_bf16, copy_rows, load_tile, settled, silu, store_tile, tile_range

SCALE_GROUP = tl.constexpr(32)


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
def _widen(
    packed: tl.tensor,
    scales: tl.tensor,
    wide: tl.tensor,
    expert: tl.tensor,
    tile: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    STRIDES: tl.constexpr,
    SCALE_STRIDES: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = (K + DEPTH - 1) // DEPTH
    channel = tile_range(tile // STEPS, CHANNELS)
    weights = _decoded(packed, scales, expert, channel, tile % STEPS, N, K, STRIDES, SCALE_STRIDES, DEPTH)
    store_tile(wide + expert.to(tl.int64) * (N * K), channel, tile_range(tile % STEPS, DEPTH), channel < N, weights, K)


@triton.jit
def edge_sorting_kernel(
    expert_ids: tl.tensor,
    offsets: tl.tensor,
    order: tl.tensor,
    inverse: tl.tensor,
    tokens: tl.tensor,
    aligned_tokens: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    TOKEN_STRIDES: tl.constexpr,
    STEP: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """The first programs take an expert each. Any others copy the tokens to aligned rows."""
    program = tl.program_id(0)
    grid_dependency_sync()
    if program < EXPERTS:
        store_offsets(
            offsets, program, list_edges(expert_ids, count * TOP_K, program, order, 1, STEP, RUN, inverse)[1], EXPERTS
        )
    else:
        copy_rows(tokens, aligned_tokens, program - EXPERTS, count, WIDTH, TOKEN_STRIDES)


@triton.jit
def widening_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    down: tl.tensor,
    gate_scales: tl.tensor,
    up_scales: tl.tensor,
    down_scales: tl.tensor,
    offsets: tl.tensor,
    wide_gate: tl.tensor,
    wide_up: tl.tensor,
    wide_down: tl.tensor,
    WIDTH: tl.constexpr,
    INNER: tl.constexpr,
    GATE_STRIDES: tl.constexpr,
    UP_STRIDES: tl.constexpr,
    DOWN_STRIDES: tl.constexpr,
    GATE_SCALE_STRIDES: tl.constexpr,
    UP_SCALE_STRIDES: tl.constexpr,
    DOWN_SCALE_STRIDES: tl.constexpr,
    CHANNELS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The wide matrices are BF16 `[experts, rows, K]`. Experts with no edge are left out."""
    tile, expert = tl.program_id(0), tl.program_id(1)
    grid_dependency_sync()
    if tl.load(offsets + expert) < tl.load(offsets + expert + 1):
        _widen(
            gate, gate_scales, wide_gate, expert, tile, INNER, WIDTH, GATE_STRIDES, GATE_SCALE_STRIDES, CHANNELS, DEPTH
        )
        _widen(up, up_scales, wide_up, expert, tile, INNER, WIDTH, UP_STRIDES, UP_SCALE_STRIDES, CHANNELS, DEPTH)
        _widen(
            down, down_scales, wide_down, expert, tile, WIDTH, INNER, DOWN_STRIDES, DOWN_SCALE_STRIDES, CHANNELS, DEPTH
        )


@triton.jit
def _weights(
    matrices: tl.tensor,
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
    """From the packed matrices, or from the widened ones."""
    if matrices.dtype.element_ty == tl.uint8:
        weights = _decoded(matrices, scales, expert, channel, step, N, K, STRIDES, SCALE_STRIDES, DEPTH)
    else:
        k = tile_range(step, DEPTH)
        weights = load_tile(matrices + expert.to(tl.int64) * (N * K), channel, k, channel < N, k < K, K, 1)
    return weights


@triton.jit
def _added_product(total: tl.tensor, weights: tl.tensor, x: tl.tensor, matrices: tl.tensor) -> tl.tensor:
    """Weights that were decoded from packed `matrices` are in registers."""
    total = tl.dot(weights, x, total)
    return settled(total) if matrices.dtype.element_ty == tl.uint8 else total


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
            weights = _weights(
                gate, gate_scales, expert, channel, step, INNER, WIDTH, GATE_STRIDES, GATE_SCALE_STRIDES, DEPTH
            )
            gates = _added_product(gates, weights, x, gate)
            weights = _weights(up, up_scales, expert, channel, step, INNER, WIDTH, UP_STRIDES, UP_SCALE_STRIDES, DEPTH)
            ups = _added_product(ups, weights, x, up)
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
            weights = _weights(down, down_scales, expert, channel, step, WIDTH, INNER, STRIDES, SCALE_STRIDES, DEPTH)
            x = load_tile(activations, k, place, k < INNER, has_place, 1, INNER)
            total = _added_product(total, weights, x, down)
        store_tile(products, tl.load(order + place, has_place, 0), channel, has_place, total.T, WIDTH)


@triton.jit
def tile_table_kernel(offsets: tl.tensor, table: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr) -> None:
    """A program writes one tile's entry of the table that `int4_product_kernel` reads."""
    grid_dependency_sync()
    words = group_span(offsets, tl.program_id(0), EXPERTS, ROWS)
    for i in tl.static_range(len(words)):
        tl.store(table + len(words) * tl.program_id(0) + i, words[i])


@triton.jit
def route_summing_kernel(
    products: tl.tensor,
    inverse: tl.tensor,
    route_weights: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    WEIGHT_STRIDES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With `inverse`, `products` is in the sorted order."""
    token, column = tile_range(tl.program_id(0), ROWS).to(tl.int64), tile_range(tl.program_id(1), COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    grid_dependency_sync()
    for route in tl.static_range(TOP_K):
        weight = tl.load(route_weights + token * WEIGHT_STRIDES[0] + route * WEIGHT_STRIDES[1], token < count, 0.0)
        row = token * TOP_K + route
        if inverse is not None:
            row = tl.load(inverse + row, token < count, 0)
        total += weight[:, None] * load_tile(products, row, column, token < count, column < WIDTH, WIDTH, 1)
    store_tile(out, token, column, token < count, total, WIDTH)
