"""What the paged kernel knows at compile time, its buffers, and how keys are shared out among CTAs."""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.problem import PagedCache
from muse_kernels.hopper.memory import load_global
from muse_kernels.hopper.threads import from_lane, lane_index, running_sum

KV_HEADS = gl.constexpr(2)
Q_HEADS = gl.constexpr(16)
QKV_WIDTH = gl.constexpr(2304)
TILE_KEYS = gl.constexpr(64)
CTA_THREADS = gl.constexpr(512)
TEAM_THREADS = gl.constexpr(256)  # a warpgroup for each KV head; a CTA's two teams take alternate tiles
CTA_BARRIER = gl.constexpr(8)
TEAM_BARRIERS, TURN_BARRIERS = gl.constexpr(9), gl.constexpr(11)  # the first of two each
RUN_START_TILES = gl.constexpr(8)  # what starting on another request costs a CTA

# A team's shared memory: a ring of K and V tiles as cached, two FP16 copies of each head's V,
# and a ring of page-table entries.
STAGES = gl.constexpr(4)
TILE_BYTES = gl.constexpr(8192)
WIDE_VALUES = gl.constexpr(STAGES * 2 * TILE_BYTES)
PAGE_ENTRIES = gl.constexpr(WIDE_VALUES + 4 * TILE_BYTES)
TEAM_BYTES = gl.constexpr(PAGE_ENTRIES + 2 * STAGES * 4 * TILE_KEYS)
# After both teams': the E4M3 queries as [token, KV head, head, 80 bytes], and the new tokens' cache rows.
QUERIES = gl.constexpr(2 * TEAM_BYTES)
QUERY_PITCH = gl.constexpr(80)
NEW_ROWS = gl.constexpr(QUERIES + 8 * Q_HEADS * QUERY_PITCH)
PAGED_SHARED_BYTES = gl.constexpr(NEW_ROWS + 8 * 256)


class PagedTiling(NamedTuple):
    splits: int  # CTAs for each request; 0 shares all of them out by the requests' lengths
    spread: int  # the groups of eight lanes that merge one head: 1, 4 (a warp) or 64 (a CTA)
    loads: int  # the parts that such a group waits for at once
    ahead: int = 2  # tiles that a team has requested and not yet used. A thread that asks for more is stalled.


class PagedPlan(NamedTuple):
    q_len: gl.constexpr
    page: gl.constexpr
    window: gl.constexpr
    has_rope: gl.constexpr
    most_tiles: gl.constexpr  # of a run
    takes_turns: gl.constexpr
    splits: gl.constexpr
    spread: gl.constexpr
    loads: gl.constexpr
    ahead: gl.constexpr


class PagedBuffers(NamedTuple):
    qkv: torch.Tensor
    cache: PagedCache
    frequencies: torch.Tensor
    parts: torch.Tensor  # a mailbox of FP16 pairs, `[slots, q_len * 16 heads, 32]`
    log_sums: torch.Tensor  # and one of FP32, `[slots, q_len * 16 heads]`
    out: torch.Tensor
    score_scale: float


class Run(NamedTuple):
    """Consecutive tiles of one request's keys, the new tokens included."""

    request: gl.tensor
    length: gl.tensor  # the request's cached tokens
    first_position: gl.tensor
    tiles: gl.tensor
    slot: gl.tensor


class Shares(NamedTuple):
    """All requests' tiles end to end, a request to each lane, each after a gap of RUN_START_TILES."""

    length: gl.tensor
    start: gl.tensor
    end: gl.tensor
    per_cta: gl.tensor


@gluon.jit
def _oldest_position(length: gl.tensor, plan: PagedPlan) -> gl.tensor:
    return gl.maximum(length - plan.window + 1, 0) if plan.window else 0


@gluon.jit
def _tile_count(length: gl.tensor, plan: PagedPlan) -> gl.tensor:
    return (length - _oldest_position(length, plan) + (plan.q_len + TILE_KEYS - 1)) >> 6


@gluon.jit
def even_run(buffers: PagedBuffers, plan: PagedPlan) -> Run:
    cta = gl.program_id(0)
    request, split = cta // plan.splits, cta % plan.splits
    length = load_global(buffers.cache.lengths + request, True, (0,))[0]
    first, end = [_tile_count(length, plan) * edge // plan.splits for edge in (split, split + 1)]
    return Run(request, length, _oldest_position(length, plan) + first * TILE_KEYS, end - first, cta)


@gluon.jit
def share_by_length(requests: gl.tensor, buffers: PagedBuffers, plan: PagedPlan) -> Shares:
    is_request = lane_index() < requests
    length = load_global(buffers.cache.lengths + lane_index(), is_request, (0,))[0]
    tiles = gl.where(is_request, _tile_count(length, plan), 0)
    end = running_sum(gl.where(is_request, tiles + RUN_START_TILES, 0))
    return Shares(length, end - tiles, end, (from_lane(end, 31) + gl.num_programs(0) - 1) // gl.num_programs(0))


@gluon.jit
def _overlap(shares: Shares) -> tuple[gl.tensor, gl.tensor]:
    """The first tile that this CTA has of this lane's request, and how many, which may be negative."""
    first = gl.maximum(gl.program_id(0) * shares.per_cta, shares.start)
    return first - shares.start, gl.minimum((gl.program_id(0) + 1) * shares.per_cta, shares.end) - first


@gluon.jit
def has_share(shares: Shares) -> gl.tensor:
    return _overlap(shares)[1] > 0


@gluon.jit
def shared_run(request: gl.tensor, shares: Shares, plan: PagedPlan) -> Run:
    first, tiles = _overlap(shares)
    length = from_lane(shares.length, request)
    first_position = _oldest_position(length, plan) + from_lane(first, request) * TILE_KEYS
    return Run(request, length, first_position, from_lane(tiles, request), gl.program_id(0) + request)


@gluon.jit
def slots_of(request: gl.tensor, shares: Shares, plan: PagedPlan) -> tuple[gl.tensor, gl.tensor]:
    """The first mailbox slot of a request's runs, and their number."""
    if plan.splits:
        first, count = request * plan.splits, plan.splits
    else:
        first_cta, last_cta = shares.start // shares.per_cta, (shares.end - 1) // shares.per_cta
        first, count = from_lane(first_cta, request) + request, from_lane(last_cta - first_cta + 1, request)
    return first, count
