"""A program takes one query's heads of one KV head. The codes are exact in BF16, so their scales go onto the scores."""

import triton
import triton.language as tl

from muse_kernels.hopper.compile_time import padded
from muse_kernels.hopper.launch import grid_dependency_sync
from muse_kernels.pipelines.split_k import split_steps
from muse_kernels.pipelines.tiles import load_tile, store_tile, tile_range

STATISTICS = tl.constexpr(3)  # of a split: its highest score, the sum of its weights, and the bits of its count
LOWEST = tl.constexpr(-1e30)  # finite, so that a query with no entry gets zeros and no NaN


@triton.jit
def _gathered(
    cache: tl.tensor,
    scales: tl.tensor,
    page: tl.tensor,
    offset: tl.tensor,
    kv_head: tl.tensor,
    takes_part: tl.tensor,
    DIM: tl.constexpr,
    STRIDES: tl.constexpr,
    SCALE_STRIDES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """BF16 `[entries, dim]`, and each row's scale."""
    channel = tl.arange(0, padded(DIM))
    rows = cache + page * STRIDES[0] + offset * STRIDES[1] + kv_head * STRIDES[2]
    codes = tl.load(rows[:, None] + channel[None, :] * STRIDES[3], takes_part[:, None] & (channel < DIM)[None, :], 0)
    scale = tl.load(scales + page * SCALE_STRIDES[0] + kv_head * SCALE_STRIDES[1], takes_part, 0.0)
    return codes.to(tl.float8e4nv, bitcast=True).to(tl.bfloat16), scale


@triton.jit
def sparse_attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    indices: tl.tensor,
    request: tl.tensor,
    page_table: tl.tensor,
    valid: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    partials: tl.tensor,
    statistics: tl.tensor,
    scale: tl.tensor,
    entries: tl.tensor,
    pages: tl.tensor,
    DIM: tl.constexpr,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    Q_STRIDES: tl.constexpr,
    K_STRIDES: tl.constexpr,
    V_STRIDES: tl.constexpr,
    K_SCALE_STRIDES: tl.constexpr,
    V_SCALE_STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    """With `partials`, a program takes only some of the entries, and leaves its sums for `sparse_merging_kernel`."""
    HEAD_TILES: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    query, kv_head = tl.program_id(0).to(tl.int64), (tl.program_id(1) // HEAD_TILES).to(tl.int64)
    member, channel = tile_range(tl.program_id(1) % HEAD_TILES, HEADS), tl.arange(0, padded(DIM))
    head, has_head = kv_head * GROUP + member, member < GROUP
    grid_dependency_sync()
    queries = load_tile(q + query * Q_STRIDES[0], head, channel, has_head, channel < DIM, Q_STRIDES[1], Q_STRIDES[2])
    own_request = tl.load(request + query).to(tl.int64)
    length = tl.load(lengths + own_request, tl.load(valid + query) != 0, 0)

    highest, weight_sum = tl.full([HEADS], LOWEST, tl.float32), tl.zeros([HEADS], tl.float32)
    total, count = tl.zeros([HEADS, padded(DIM)], tl.float32), tl.zeros([ENTRIES], tl.int32)
    first, end = (0, tl.cdiv(entries, ENTRIES)) if partials is None else split_steps(tl.cdiv(entries, ENTRIES))
    for step in range(first, end):
        entry = tile_range(step, ENTRIES)
        index = tl.load(indices + query * entries + entry, entry < entries, -1)
        takes_part = (index >= 0) & (index < length)
        page = tl.load(page_table + own_request * pages + index // BLOCK, takes_part, 0).to(tl.int64)
        keys, key_scales = _gathered(
            k, k_scale, page, index % BLOCK, kv_head, takes_part, DIM, K_STRIDES, K_SCALE_STRIDES
        )
        values, value_scales = _gathered(
            v, v_scale, page, index % BLOCK, kv_head, takes_part, DIM, V_STRIDES, V_SCALE_STRIDES
        )
        scores = tl.where(takes_part[None, :], tl.dot(queries, keys.T) * (key_scales * scale)[None, :], float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        total = tl.dot((weights * value_scales[None, :]).to(tl.bfloat16), values, total * decay[:, None])
        highest, weight_sum = higher, weight_sum * decay + tl.sum(weights, 1)
        count += takes_part.to(tl.int32)
    row = query * KV_HEADS * GROUP + head
    if partials is None:
        store_tile(out, row, channel, has_head, total / tl.maximum(weight_sum, 1)[:, None], DIM)
        tl.store(counts + query, tl.sum(count), tl.program_id(1) == 0)
    else:
        part = row * tl.num_programs(2) + tl.program_id(2)
        store_tile(partials, part, channel, has_head, total, DIM)
        tl.store(statistics + STATISTICS * part, highest, has_head)
        tl.store(statistics + STATISTICS * part + 1, weight_sum, has_head)
        tl.store(statistics + STATISTICS * part + 2, tl.sum(count).to(tl.float32, bitcast=True), has_head)


@triton.jit
def sparse_merging_kernel(
    partials: tl.tensor,
    statistics: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """A program takes one head of one query."""
    query, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, split, channel = query * tl.num_programs(1) + head, tl.arange(0, SPLITS), tl.arange(0, padded(DIM))
    part, has_part = row * splits + split, split < splits
    grid_dependency_sync()
    totals = load_tile(partials, part, channel, has_part, channel < DIM, DIM, 1)
    highest = tl.load(statistics + STATISTICS * part, has_part, LOWEST)
    weight_sums = tl.load(statistics + STATISTICS * part + 1, has_part, 0.0)
    count = tl.load(statistics + STATISTICS * part + 2, has_part, 0.0).to(tl.int32, bitcast=True)
    decay = tl.exp(highest - tl.max(highest))
    merged = tl.sum(totals * decay[:, None], 0) / tl.maximum(tl.sum(weight_sums * decay), 1)
    tl.store(out + row * DIM + channel, merged.to(tl.bfloat16), channel < DIM)
    tl.store(counts + query, tl.sum(count), head == 0)
