"""What ordinary attention knows at compile time, and its buffers.

The lengths are on the GPU, so a launch is planned without them. Nor does a plan depend on the page table's width.
"""

import math
from typing import NamedTuple

import torch
import triton
from triton.experimental.gluon import language as gl

from muse_kernels.attention.gqa.problem import GqaInputs, GqaRule, GqaWeights, Ragged
from muse_kernels.attention.problem import PagedCache
from muse_kernels.hopper.compile_time import rounded_up
from muse_kernels.hopper.launch import sm_count
from muse_kernels.hopper.shared_layout import SharedLayout
from muse_kernels.hopper.wgmma import SWIZZLE_PERIOD

WARP_KEYS = gl.constexpr(16)  # that a warp copies in a step. They are one MMA's M.
MMA_ROWS = gl.constexpr(8)  # of queries, which are its N
WIDE_ROWS = gl.constexpr(64)  # of queries in wgmma's M. A warpgroup's step has as many keys.
WIDE_BLOCK_BYTES = gl.constexpr(WIDE_ROWS * 128)  # 64 channels of those queries or keys, as wgmma reads them
GQA_BARRIER, TEAM_BARRIERS = gl.constexpr(9), gl.constexpr(10)
PITCH_PADDING = gl.constexpr(16)  # bytes after a row in shared memory, which spread the rows over the banks
MOST_CONSTANT_PAGE = 256  # A larger one may be a whole request's cache, whose size changes from call to call.


class GqaTiling(NamedTuple):
    rows: int  # of a block: queries of one KV head, which are a token's heads and then the next token's
    warps: int
    stages: int
    ctas_per_sm: int  # that take shares; with 0, each request has its own CTAs
    registers: int
    vectors: int = 1  # of four channels, in the piece of one query that a thread finishes at a time
    lane_requests: int = 0  # whose lengths a lane reads
    least_share: int = 0  # in steps. Fewer would only make more parts to merge.
    restart: int = 0  # steps with no keys at the start of each request, which stand for the cost of starting


class GqaPlan(NamedTuple):
    q_len: gl.constexpr  # the most new tokens of a request
    kv_heads: gl.constexpr
    group: gl.constexpr  # query heads that share a KV head
    head_dim: gl.constexpr
    head_bytes: gl.constexpr  # in the cache
    is_fp8: gl.constexpr
    element: gl.constexpr  # of the inputs and the output: "bf16" or "f16"
    mma_element: gl.constexpr
    has_key_scales: gl.constexpr  # one for each KV head
    has_value_scales: gl.constexpr
    page: gl.constexpr  # 0 where it is known only at run time
    has_like_rows: gl.constexpr  # a key and its value have the same row number
    rotated: gl.constexpr  # channels of a head
    has_new_keys: gl.constexpr  # otherwise they are in the cache already
    rule: GqaRule
    rows: gl.constexpr
    blocks: gl.constexpr  # that cover a request's queries of one KV head
    is_wide: gl.constexpr  # the teams are warpgroups, and otherwise single warps
    vectors: gl.constexpr
    pieces: gl.constexpr  # of a block
    warps: gl.constexpr
    teams: gl.constexpr  # of warps, which take steps in turn
    step_keys: gl.constexpr
    shares: gl.constexpr  # into which all requests' steps are cut, or 0 if each request has its own CTAs
    least_share: gl.constexpr
    restart: gl.constexpr
    lane_requests: gl.constexpr
    opens_slots: gl.constexpr  # which saves 0.3 us of one request's time, and costs more where memory is busy
    stages: gl.constexpr  # of each team. A stage has a step's keys and then its values.
    stage_bytes: gl.constexpr
    team_bytes: gl.constexpr  # its stages, and then any widened step. In the end its sums take their place.
    # Offsets in shared memory, which starts with the block's queries.
    rings: gl.constexpr
    entries: gl.constexpr  # of the page table, for the step that will follow in each stage of each warp
    sinks: gl.constexpr
    shared_bytes: gl.constexpr


class CacheRows(NamedTuple):
    """A cache's strides. A row number counts in `pitch`es, so that it fits a word whatever the layout."""

    page: int  # rows from one page to the next
    token: int  # and from one token to the next within a page
    pitch: int  # in elements
    head: int


class GqaBuffers(NamedTuple):
    inputs: GqaInputs
    strides: tuple[tuple[int, ...], ...]  # of each of those, and last of `out`
    starts: torch.Tensor | None
    cache: PagedCache  # with each new row as two int32 words
    cache_rows: tuple[CacheRows, CacheRows]
    page: int
    weights: GqaWeights
    out: torch.Tensor
    lse: torch.Tensor
    parts: torch.Tensor | None  # mailboxes of FP32 words: `[CTAs, 2, vectors, pieces, 4]`
    part_lse: torch.Tensor | None  # and `[CTAs, 2, pieces]`
    requests: int
    table_pitch: int


class Block(NamedTuple):
    """The queries that a CTA has of every request. Rows past the last query stand for it, and are never stored."""

    kv_head: gl.tensor
    first_row: gl.tensor


class Request(NamedTuple):
    number: gl.tensor
    length: gl.tensor  # its cached tokens
    first_token: gl.tensor  # among all the new ones
    new_tokens: gl.tensor


class Segment(NamedTuple):
    """The positions of one request that a CTA attends to."""

    request: Request
    first: gl.tensor
    end: gl.tensor


def cache_rows_of(cached: torch.Tensor) -> CacheRows:
    pages, page, heads = (
        stride if size > 1 else 0 for size, stride in zip(cached.shape[:3], cached.stride(), strict=False)
    )
    pitch = math.gcd(pages, page) or cached.shape[3]
    return CacheRows(pages // pitch, page // pitch, pitch, heads)


def _rotated_channels(weights: GqaWeights) -> int:
    if weights.frequencies is not None:
        return 2 * len(weights.frequencies)
    return 0 if weights.cos_sin is None else weights.cos_sin.shape[1]


def plan_gqa(
    inputs: GqaInputs, ragged: Ragged | None, cache: PagedCache, weights: GqaWeights, rule: GqaRule, tiling: GqaTiling
) -> GqaPlan:
    (_, q_len, q_heads, head_dim), (_, page, kv_heads, _) = inputs.q.shape, cache.k.shape
    q_len, group, is_fp8 = ragged.most if ragged else q_len, q_heads // kv_heads, cache.k.itemsize == 1
    blocks, is_wide = triton.cdiv(q_len * group, tiling.rows), tiling.rows == WIDE_ROWS.value
    element, team_warps = "f16" if inputs.q.dtype == torch.float16 else "bf16", 4 if is_wide else 1
    shares = max(tiling.ctas_per_sm * sm_count(cache.k.device) // (kv_heads * blocks), 1) if tiling.ctas_per_sm else 0

    step_keys, alignment = team_warps * WARP_KEYS.value, SWIZZLE_PERIOD.value if is_wide else 128
    stage_bytes = 2 * step_keys * head_dim * cache.k.itemsize
    ring_bytes = (tiling.stages + 2 * (is_wide and is_fp8)) * stage_bytes
    team_bytes = rounded_up(max(ring_bytes, tiling.rows * (4 * head_dim + PITCH_PADDING.value)), alignment)
    layout = SharedLayout(
        queries=rounded_up(tiling.rows * (2 * head_dim + (0 if is_wide else PITCH_PADDING.value)), alignment),
        rings=tiling.warps // team_warps * team_bytes,
        entries=4 * tiling.warps * tiling.stages * WARP_KEYS.value,
        sinks=4 * tiling.rows,
    )
    key_scale, value_scale = (scale is not None and scale.numel() > 1 for scale in (cache.key_scale, cache.value_scale))
    return GqaPlan(
        q_len=q_len,
        kv_heads=kv_heads,
        group=group,
        head_dim=head_dim,
        head_bytes=head_dim * cache.k.itemsize,
        is_fp8=is_fp8,
        element=element,
        mma_element="f16" if is_fp8 else element,
        has_key_scales=key_scale,
        has_value_scales=value_scale,
        page=page if page <= MOST_CONSTANT_PAGE else 0,
        has_like_rows=cache_rows_of(cache.k)[:2] == cache_rows_of(cache.v)[:2],
        rotated=_rotated_channels(weights),
        has_new_keys=inputs.k is not None,
        rule=rule,
        rows=tiling.rows,
        blocks=blocks,
        is_wide=is_wide,
        vectors=tiling.vectors,
        pieces=tiling.rows * head_dim // (4 * tiling.vectors),
        warps=tiling.warps,
        teams=tiling.warps // team_warps,
        step_keys=step_keys,
        shares=shares,
        least_share=tiling.least_share,
        restart=tiling.restart,
        lane_requests=tiling.lane_requests,
        opens_slots=len(cache.lengths) == 1,
        stages=tiling.stages,
        stage_bytes=stage_bytes,
        team_bytes=team_bytes,
        rings=layout["rings"],
        entries=layout["entries"],
        sinks=layout["sinks"],
        shared_bytes=layout.size,
    )
