"""The three launches and their tiles."""

import torch
from triton import cdiv

from muse_kernels.pipelines.grouping import most_group_tiles
from muse_kernels.pipelines.heuristics import sorting_run
from muse_kernels.pipelines.plan import Buffer, Launch, Plan, Strides, planned, tile_for
from muse_kernels.pipelines.routed_experts.kernels import double_sorting_kernel, edge_summing_kernel, routed_gemm_kernel
from muse_kernels.pipelines.tiles import COPIED_ROWS, aligned_width, is_worth_aligning


@planned
def _plan(count: int, edges: int, weight_shape: torch.Size, *strides: Strides) -> Plan:
    experts, width, outputs = weight_shape
    copied_width = aligned_width(width) if is_worth_aligning(count, width, strides[0]) else 0
    sorted_at_once, run, rows = 16, sorting_run(edges, experts), tile_for(edges // experts, 16, 128)
    is_wide = rows == 128 and strides[1][1] % 8 == 0  # unaligned rows are loaded by element, into registers
    columns, summed_columns = tile_for(outputs, 32, 128 if is_wide else 64), tile_for(outputs, 128, 1024)
    tables = {"counts": experts, "offsets": experts + 1, "sorted_tokens": edges, "order": edges, "inverse": edges}
    results = {name: Buffer((size,), torch.int32) for name, size in (tables | {"token_offsets": count + 1}).items()}
    scratch = {
        "token_order": Buffer((2 * edges,), torch.int32),
        "products": Buffer((edges, outputs)),
        "aligned_tokens": Buffer((count, copied_width)),
    }
    launches = (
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
            STEP=tile_for(edges, 256, 2048 if run == 1 else 8192),
            RUN=run,
            LISTED_STEP=128,
        ),
        Launch(
            routed_gemm_kernel,
            (most_group_tiles(edges, experts, rows), cdiv(outputs, columns)),
            warps=8 if rows == 128 else 4,
            tokens="aligned_tokens" if copied_width else "tokens",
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
    inputs = "tokens", "token_ids", "expert_ids", "edge_weights", "weight", "bias"
    return Plan(inputs, results | {"out": Buffer((count, outputs))}, scratch, launches)


def run_variable_route_experts(
    tokens: torch.Tensor,
    token_ids: torch.Tensor,
    expert_ids: torch.Tensor,
    edge_weights: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    """The edges' ids and weights are contiguous."""
    plan = _plan(tokens.shape[0], token_ids.numel(), weight.shape, tokens.stride(), weight.stride(), bias.stride())
    return plan(tokens, token_ids, expert_ids, edge_weights, weight, bias)
