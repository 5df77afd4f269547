"""What ordinary attention knows at compile time, and its buffers.

The lengths are on the GPU, so a launch is planned by what the page table could hold.
"""

from typing import NamedTuple

import torch
import triton
from triton.experimental.gluon import language as gl

from muse_kernels.attention.gqa.problem import GqaInputs, GqaRule, GqaWeights
from muse_kernels.attention.prefetch import is_small_table
from muse_kernels.attention.problem import PagedCache
from muse_kernels.hopper.compile_time import padded, rounded_up
from muse_kernels.hopper.launch import sm_count

STEP_KEYS = gl.constexpr(16)  # one MMA's M
MMA_ROWS = gl.constexpr(8)  # of queries, which are its N
GQA_BARRIER = gl.constexpr(9)
PITCH_PADDING = gl.constexpr(16)  # bytes after a row in shared memory, which spread the rows over the banks

MOST_BLOCK_ROWS, MOST_BLOCK_SUMS = 32, 4096  # for which a warp has registers
LIGHT_BLOCK_SUMS = 1024  # for which 128 registers are enough
EVEN_WAVES = 4  # of whole requests, which then even out by themselves
MOST_UNSHARED_KEYS = 256
RESTART_BYTES = 64 << 10  # that an SM could read in the time that it takes to begin on another request


class GqaTiling(NamedTuple):
    warps: int
    ring_bytes: int  # of all their stages
    least_share: int = 0  # in steps. Fewer would only make more parts to merge.


SHARED_TILING = GqaTiling(warps=8, ring_bytes=128 << 10, least_share=8)
WHOLE_TILING = GqaTiling(warps=8, ring_bytes=64 << 10)


class GqaPlan(NamedTuple):
    q_len: gl.constexpr
    kv_heads: gl.constexpr
    group: gl.constexpr  # query heads that share a KV head
    head_dim: gl.constexpr
    head_bytes: gl.constexpr  # in the cache
    is_fp8: gl.constexpr
    page: gl.constexpr
    rotated: gl.constexpr  # channels of a head
    has_new_keys: gl.constexpr  # otherwise they are in the cache already
    rule: GqaRule
    rows: gl.constexpr  # of a block: queries of one KV head, which are a token's heads and then the next token's
    blocks: gl.constexpr  # that cover a request's queries of one KV head
    shares: gl.constexpr  # into which all requests' steps are cut, or 0 if each request has its own CTAs
    least_share: gl.constexpr
    restart: gl.constexpr  # steps with no keys at the start of each request, which stand for the cost of starting
    lane_requests: gl.constexpr  # whose lengths a lane reads
    opens_slots: gl.constexpr  # which saves 0.3 us of one request's time, and costs more where memory is busy
    prefetches_table: gl.constexpr
    warps: gl.constexpr
    stages: gl.constexpr  # of each warp. A stage has a step's keys, its values, and a later step's pages.
    stage_bytes: gl.constexpr
    # Offsets in shared memory, which starts with the block's queries.
    sinks: gl.constexpr
    rings: gl.constexpr
    ring_bytes: gl.constexpr  # of each warp, whose sums take the place of its stages in the end


class GqaBuffers(NamedTuple):
    inputs: GqaInputs
    strides: tuple[tuple[int, ...], ...]  # of each of those
    cache: PagedCache  # with each new row as two int32 words
    weights: GqaWeights
    out: torch.Tensor
    lse: torch.Tensor
    parts: torch.Tensor | None  # mailboxes of FP32 words: `[CTAs, 2, a block's quads, 4]`
    part_lse: torch.Tensor | None  # and one for each of those quads
    requests: int
    most_pages: int


class Block(NamedTuple):
    """The queries that a CTA has of every request. Rows past the last query stand for it, and are never stored."""

    kv_head: gl.tensor
    first_row: gl.tensor


class Segment(NamedTuple):
    """The positions of one request that a CTA attends to."""

    request: gl.tensor
    length: gl.tensor
    first: gl.tensor
    end: gl.tensor


def plan_gqa(inputs: GqaInputs, cache: PagedCache, weights: GqaWeights, rule: GqaRule) -> GqaPlan:
    (requests, q_len, q_heads, head_dim), (_, page, kv_heads, _) = inputs.q.shape, cache.k.shape
    group, head_bytes = q_heads // kv_heads, head_dim * cache.k.element_size()
    blocks = triton.cdiv(q_len * group, min(MOST_BLOCK_ROWS, MOST_BLOCK_SUMS // head_dim))
    rows = rounded_up(triton.cdiv(q_len * group, blocks), MMA_ROWS.value)
    shares, capacity = sm_count(cache.k.device) // (kv_heads * blocks), cache.page_table.shape[1] * page
    most_keys = min(capacity, rule.window + q_len - 1 if rule.window else capacity)
    if most_keys <= MOST_UNSHARED_KEYS or requests >= EVEN_WAVES * shares or shares == 1:
        shares = 0

    tiling, step_bytes = SHARED_TILING if shares else WHOLE_TILING, 2 * STEP_KEYS.value * head_bytes
    warp_steps = triton.cdiv(most_keys, STEP_KEYS.value * tiling.warps)
    stages = max(min(tiling.ring_bytes // (tiling.warps * step_bytes), warp_steps, 4), 1)
    stage_bytes = rounded_up(step_bytes + 4 * STEP_KEYS.value, 128)
    sinks = rows * (2 * head_dim + PITCH_PADDING.value)
    return GqaPlan(
        q_len=q_len,
        kv_heads=kv_heads,
        group=group,
        head_dim=head_dim,
        head_bytes=head_bytes,
        is_fp8=cache.k.element_size() == 1,
        page=page,
        rotated=0 if weights.cos_sin is None else weights.cos_sin.shape[1],
        has_new_keys=inputs.k is not None,
        rule=rule,
        rows=rows,
        blocks=blocks,
        shares=shares,
        least_share=tiling.least_share,
        restart=RESTART_BYTES // step_bytes if shares and requests > 1 else 0,
        lane_requests=padded(triton.cdiv(requests, 32)) if shares else 0,
        opens_slots=requests == 1,
        prefetches_table=is_small_table(cache.page_table),
        warps=tiling.warps,
        stages=stages,
        stage_bytes=stage_bytes,
        sinks=sinks,
        rings=rounded_up(sinks + 4 * rows, 128),
        ring_bytes=rounded_up(max(stages * stage_bytes, rows * (4 * head_dim + PITCH_PADDING.value)), 128),
    )
