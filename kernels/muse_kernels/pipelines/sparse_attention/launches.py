"""One launch, and a second that merges the splits of a long list of entries."""

import torch
from triton import cdiv

from muse_kernels.hopper.compile_time import padded
from muse_kernels.pipelines.heuristics import sparse_tiling
from muse_kernels.pipelines.plan import Buffer, Launch, Plan, Strides, planned
from muse_kernels.pipelines.sparse_attention.kernels import STATISTICS, sparse_attention_kernel, sparse_merging_kernel


@planned
def _plan(q_shape: torch.Size, block: int, kv_heads: int, entries: int, pages: int, *strides: Strides) -> Plan:
    (queries, q_heads, dim), heads = q_shape, 16
    head_tiles = kv_heads * cdiv(q_heads // kv_heads, heads)
    tiling = sparse_tiling(queries * head_tiles, entries, dim)
    splits = tiling.splits
    launch = Launch(
        sparse_attention_kernel,
        (queries, head_tiles, splits),
        warps=tiling.warps,
        stages=tiling.stages,
        partials="partials" if splits > 1 else None,
        statistics="statistics" if splits > 1 else None,
        entries=entries,
        pages=pages,
        DIM=dim,
        GROUP=q_heads // kv_heads,
        KV_HEADS=kv_heads,
        BLOCK=block,
        Q_STRIDES=strides[0],
        K_STRIDES=strides[1],
        V_STRIDES=strides[2],
        K_SCALE_STRIDES=strides[3],
        V_SCALE_STRIDES=strides[4],
        HEADS=heads,
        ENTRIES=tiling.depth,
    )
    inputs = "q", "k", "v", "k_scale", "v_scale", "indices", "request", "page_table", "valid", "lengths"
    outputs = {"out": Buffer(q_shape), "counts": Buffer((queries,), torch.int32)}
    if splits == 1:
        return Plan(inputs, outputs, {}, [launch], scalars=["scale"])
    merge = Launch(sparse_merging_kernel, (queries, q_heads), splits=splits, DIM=dim, SPLITS=max(8, padded(splits)))
    parts = queries, q_heads, splits
    scratch = {
        "partials": Buffer((*parts, dim), torch.float32),
        "statistics": Buffer((*parts, STATISTICS.value), torch.float32),
    }
    return Plan(inputs, outputs, scratch, [launch, merge], scalars=["scale"])


def run_paged_sparse_gqa(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    k_scale: torch.Tensor,
    v_scale: torch.Tensor,
    indices: torch.Tensor,
    request: torch.Tensor,
    page_table: torch.Tensor,
    valid: torch.Tensor,
    lengths: torch.Tensor,
    block: int,
    scale: float,
) -> tuple[torch.Tensor, ...]:
    """The int32 tables are contiguous."""
    strides = q.stride(), k.stride(), v.stride(), k_scale.stride(), v_scale.stride()
    plan = _plan(q.shape, block, k.shape[2], indices.shape[1], page_table.shape[1], *strides)
    return plan(q, k, v, k_scale, v_scale, indices, request, page_table, valid, lengths, scalars=(scale,))
