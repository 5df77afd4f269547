"""The three launches and their tiles."""

import torch
from triton import cdiv

from muse_kernels.pipelines.grouping import most_group_tiles
from muse_kernels.pipelines.launch import Launch, Strides, planned, tile_for
from muse_kernels.pipelines.routed_experts.kernels import double_sorting_kernel, edge_summing_kernel, routed_gemm_kernel
from muse_kernels.pipelines.tiles import COPIED_ROWS, aligned_width, is_worth_aligning


@planned
def _launches(
    count: int, edges: int, weight_shape: torch.Size, *strides: Strides
) -> tuple[int, Launch, Launch, Launch]:
    """First comes the width of the tokens' aligned copy, or 0 if they need none."""
    experts, width, outputs = weight_shape
    copied_width = aligned_width(width) if is_worth_aligning(count, width, strides[0]) else 0
    sorted_at_once, rows = 16, tile_for(edges // experts, 16, 128)
    is_wide = rows == 128 and strides[1][1] % 8 == 0  # unaligned rows are loaded by element, into registers
    columns, summed_columns = tile_for(outputs, 32, 128 if is_wide else 64), tile_for(outputs, 128, 1024)
    return (
        copied_width,
        Launch(
            double_sorting_kernel,
            (experts + cdiv(count, sorted_at_once) + (cdiv(count, COPIED_ROWS.value) if copied_width else 0),),
            warps=8,
            edges=edges,
            count=count,
            EXPERTS=experts,
            WIDTH=width,
            TOKEN_STRIDES=strides[0],
            TOKENS=sorted_at_once,
            STEP=tile_for(edges, 256, 2048),
            LISTED_STEP=128,
        ),
        Launch(
            routed_gemm_kernel,
            (most_group_tiles(edges, experts, rows), cdiv(outputs, columns)),
            warps=8 if rows == 128 else 4,
            WIDTH=width,
            OUTPUTS=outputs,
            EXPERTS=experts,
            TOKEN_WIDTH=copied_width or width,
            TOKEN_STRIDES=(copied_width, 1) if copied_width else strides[0],
            WEIGHT_STRIDES=strides[1],
            ROWS=rows,
            COLUMNS=columns,
            DEPTH=64,
        ),
        Launch(
            edge_summing_kernel,
            (count, cdiv(outputs, summed_columns)),
            OUTPUTS=outputs,
            BIAS_STRIDES=strides[2],
            EDGES=4,
            COLUMNS=summed_columns,
        ),
    )


def run_variable_route_experts(
    tokens: torch.Tensor,
    token_ids: torch.Tensor,
    expert_ids: torch.Tensor,
    edge_weights: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    """The edges' ids and weights are contiguous."""
    count, edges, (experts, _, outputs) = tokens.shape[0], token_ids.numel(), weight.shape
    copied_width, sort, multiply, combine = _launches(
        count, edges, weight.shape, tokens.stride(), weight.stride(), bias.stride()
    )
    sizes = experts, experts + 1, edges, edges, edges, count + 1, 2 * edges
    tables = token_ids.new_empty(sum(sizes)).split_with_sizes(sizes)  # one allocation for all
    _, offsets, sorted_tokens, order, _, token_offsets, token_order = tables
    aligned = tokens.new_empty(count, copied_width) if copied_width else tokens
    sort(tokens, aligned, token_ids, expert_ids, *tables)
    multiply(aligned, weight, offsets, sorted_tokens, order, products := tokens.new_empty(edges, outputs))
    combine(
        products, bias, expert_ids, edge_weights, token_offsets, token_order, out := tokens.new_empty(count, outputs)
    )
    return *tables[:-1], out
