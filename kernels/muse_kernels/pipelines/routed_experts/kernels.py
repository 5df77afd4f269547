"""Three launches: both sorts, a grouped GEMM, and each token's sum over its edges, which needs no atomics."""

import triton
import triton.language as tl

from muse_kernels.hopper.launch import grid_dependency_sync
from muse_kernels.pipelines.grouping import group_tile, list_edges, sort_listed, store_offsets
from muse_kernels.pipelines.tiles import copy_rows, load_tile, silu, store_tile, tile_range


@triton.jit
def double_sorting_kernel(
    tokens: tl.tensor,
    aligned_tokens: tl.tensor,
    token_ids: tl.tensor,
    expert_ids: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    sorted_tokens: tl.tensor,
    order: tl.tensor,
    inverse: tl.tensor,
    token_offsets: tl.tensor,
    token_order: tl.tensor,
    edges: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKEN_STRIDES: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
    RUN: tl.constexpr,
    LISTED_STEP: tl.constexpr,
) -> None:
    """The first programs take an expert each, and the next a few tokens. Any others copy the tokens to aligned rows.

    `token_order` has room for twice the edges.
    """
    program, first_copier = tl.program_id(0), EXPERTS + tl.cdiv(count, TOKENS)
    grid_dependency_sync()
    if program < EXPERTS:
        start, end = list_edges(expert_ids, edges, program, order, 1, STEP, RUN, inverse, token_ids, sorted_tokens)
        store_offsets(offsets, program, end, EXPERTS)
        tl.store(counts + program, end - start)
    elif program < first_copier:
        listed, token = token_order + edges, tile_range(program - EXPERTS, TOKENS)
        start, end = list_edges(token_ids, edges, (program - EXPERTS) * TOKENS, listed, TOKENS, STEP, RUN)
        ends = sort_listed(token_ids, listed, start, end, token, token_order, LISTED_STEP)
        store_offsets(token_offsets, token, ends, count)
    else:
        copy_rows(tokens, aligned_tokens, program - first_copier, count, WIDTH, TOKEN_STRIDES)


@triton.jit
def routed_gemm_kernel(
    tokens: tl.tensor,
    weight: tl.tensor,
    offsets: tl.tensor,
    sorted_tokens: tl.tensor,
    order: tl.tensor,
    products: tl.tensor,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOKEN_WIDTH: tl.constexpr,
    TOKEN_STRIDES: tl.constexpr,
    WEIGHT_STRIDES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`products` is `[edges, OUTPUTS]`, in the edges' own order. The tokens are zero from WIDTH to TOKEN_WIDTH."""
    column = tile_range(tl.program_id(1), COLUMNS)
    grid_dependency_sync()
    expert, place, has_place = group_tile(offsets, tl.program_id(0), EXPERTS, ROWS)
    if expert < EXPERTS:
        token, matrix = tl.load(sorted_tokens + place, has_place, 0), weight + expert.to(tl.int64) * WEIGHT_STRIDES[0]
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for step in range((WIDTH + DEPTH - 1) // DEPTH):
            k = tile_range(step, DEPTH)
            x = load_tile(tokens, token, k, has_place, k < TOKEN_WIDTH, TOKEN_STRIDES[0], TOKEN_STRIDES[1])
            weights = load_tile(matrix, k, column, k < WIDTH, column < OUTPUTS, WEIGHT_STRIDES[1], WEIGHT_STRIDES[2])
            total = tl.dot(x, weights, total)
        store_tile(products, tl.load(order + place, has_place, 0), column, has_place, total, OUTPUTS)


@triton.jit
def edge_summing_kernel(
    products: tl.tensor,
    bias: tl.tensor,
    expert_ids: tl.tensor,
    edge_weights: tl.tensor,
    token_offsets: tl.tensor,
    token_order: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    BIAS_STRIDES: tl.constexpr,
    EDGES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tile_range(tl.program_id(1), COLUMNS)
    total, has_column = tl.zeros([EDGES, COLUMNS], tl.float32), column < OUTPUTS
    grid_dependency_sync()
    start, end = tl.load(token_offsets + token), tl.load(token_offsets + token + 1)
    for step in range(tl.cdiv(end - start, EDGES)):
        place = start + tile_range(step, EDGES)
        edge = tl.load(token_order + place, place < end, 0)
        expert, weight = tl.load(expert_ids + edge), tl.load(edge_weights + edge, place < end, 0.0)
        biases = load_tile(bias, expert, column, place < end, has_column, BIAS_STRIDES[0], BIAS_STRIDES[1])
        total += weight[:, None] * (biases + load_tile(products, edge, column, place < end, has_column, OUTPUTS, 1))
    tl.store(out + token * OUTPUTS + column, silu(tl.sum(total, 0)).to(tl.bfloat16), has_column)
