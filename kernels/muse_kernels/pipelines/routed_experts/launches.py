"""The three launches and their tiles."""

import torch
from triton import cdiv

from muse_kernels.pipelines.grouping import most_group_tiles
from muse_kernels.pipelines.launch import Launch, Strides, planned, tile_for
from muse_kernels.pipelines.routed_experts.kernels import double_sorting_kernel, edge_summing_kernel, routed_gemm_kernel


@planned
def _launches(count: int, edges: int, weight_shape: torch.Size, *strides: Strides) -> tuple[Launch, ...]:
    experts, width, outputs = weight_shape
    sorted_at_once, rows = 16, tile_for(edges // experts, 16, 128)
    is_wide = rows == 128 and strides[1][1] % 8 == 0  # unaligned rows are loaded by element, into registers
    columns, summed_columns = tile_for(outputs, 32, 128 if is_wide else 64), tile_for(outputs, 128, 1024)
    return (
        Launch(
            double_sorting_kernel,
            (experts + cdiv(count, sorted_at_once),),
            warps=8,
            edges=edges,
            count=count,
            EXPERTS=experts,
            TOKENS=sorted_at_once,
            EXPERT_STEP=tile_for(edges, 256, 2048),
            TOKEN_STEP=tile_for(edges, 256, 512),
        ),
        Launch(
            routed_gemm_kernel,
            (most_group_tiles(edges, experts, rows), cdiv(outputs, columns)),
            warps=8 if rows == 128 else 4,
            WIDTH=width,
            OUTPUTS=outputs,
            EXPERTS=experts,
            TOKEN_STRIDES=strides[0],
            WEIGHT_STRIDES=strides[1],
            ROWS=rows,
            COLUMNS=columns,
            DEPTH=32,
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
    sort, multiply, combine = _launches(count, edges, weight.shape, tokens.stride(), weight.stride(), bias.stride())
    sizes = experts, experts + 1, edges, edges, edges, count + 1, edges
    tables = token_ids.new_empty(sum(sizes)).split_with_sizes(sizes)  # one allocation for all
    _, offsets, sorted_tokens, order, _, token_offsets, token_order = tables
    sort(token_ids, expert_ids, *tables)
    multiply(tokens, weight, offsets, sorted_tokens, order, products := tokens.new_empty(edges, outputs))
    combine(
        products, bias, expert_ids, edge_weights, token_offsets, token_order, out := tokens.new_empty(count, outputs)
    )
    return *tables[:-1], out
