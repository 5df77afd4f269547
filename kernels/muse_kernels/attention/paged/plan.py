"""What the paged kernel knows at compile time, its buffers, and how keys are shared out among CTAs."""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.problem import PagedCache
from muse_kernels.hopper.barriers import PipelineState
from muse_kernels.hopper.memory import load_global, shared_base
from muse_kernels.hopper.threads import lane_index, shuffle, warp_prefix_sum
from muse_kernels.hopper.wgmma import SWIZZLE_PERIOD

KV_HEADS = gl.constexpr(2)
Q_HEADS = gl.constexpr(16)
QKV_WIDTH = gl.constexpr(2304)
TILE_KEYS = gl.constexpr(64)
MMA_THREADS = gl.constexpr(512)  # two pairs of consumer warpgroups, which ping-pong: they take alternate tiles
PAIR_THREADS = gl.constexpr(256)  # a warpgroup for each KV head
LOAD_THREADS = gl.constexpr(128)
MMA_BARRIER, PREPARED_BARRIER = gl.constexpr(8), gl.constexpr(9)
PING_PONG_BARRIERS = gl.constexpr(10)  # one for each pair
SPLIT_START_TILES = gl.constexpr(8)  # what starting on another request costs a CTA

# Shared memory has rings of tiles, into which a CTA's tiles go by their number: the values in FP16, a tile for each
# head; the values as cached, until they are widened; the keys, which stay for both waits; and page-table entries.
KV_STAGES = gl.constexpr(4)
TILE_BYTES = gl.constexpr(8192)
CACHED_VALUES = gl.constexpr(2 * KV_STAGES * TILE_BYTES)
CACHED_KEYS = gl.constexpr(CACHED_VALUES + KV_STAGES * TILE_BYTES)
PAGE_ENTRIES = gl.constexpr(CACHED_KEYS + 2 * KV_STAGES * TILE_BYTES)
# Then the E4M3 queries as [token, KV head, head, 80 bytes], the new tokens' cache rows, and the stages' barriers.
QUERIES = gl.constexpr(PAGE_ENTRIES + 2 * KV_STAGES * 4 * TILE_KEYS)
QUERY_PITCH = gl.constexpr(80)
NEW_ROWS = gl.constexpr(QUERIES + 8 * Q_HEADS * QUERY_PITCH)
STAGE_BARRIERS = gl.constexpr(NEW_ROWS + 8 * 256)
PAGED_SHARED_BYTES = gl.constexpr(STAGE_BARRIERS + 16 * KV_STAGES)


class PagedTiling(NamedTuple):
    splits: int  # CTAs for each request; 0 shares all of them out by the requests' lengths
    spread: int  # the groups of eight lanes that merge one head: 1, 4 (a warp) or 64 (a CTA)
    loads: int  # the parts that such a group waits for at once


class PagedPlan(NamedTuple):
    q_len: gl.constexpr
    page: gl.constexpr
    window: gl.constexpr
    has_rope: gl.constexpr
    prefetches_table: gl.constexpr
    is_cache_ready: gl.constexpr
    splits: gl.constexpr
    spread: gl.constexpr
    loads: gl.constexpr


class PagedBuffers(NamedTuple):
    qkv: torch.Tensor
    cache: PagedCache
    frequencies: torch.Tensor
    parts: torch.Tensor  # a mailbox of FP16 pairs, `[slots, q_len * 16 heads, 32]`
    lse: torch.Tensor  # and one of FP32, `[slots, q_len * 16 heads]`
    out: torch.Tensor
    score_scale: float
    requests: int
    most_pages: int


class KVSplit(NamedTuple):
    """Consecutive tiles of one request's keys, the new tokens included."""

    request: gl.tensor
    length: gl.tensor  # the request's cached tokens
    first_position: gl.tensor
    tiles: gl.tensor
    slot: gl.tensor  # in the mailbox
    first_number: gl.tensor  # of its first tile, among all that the CTA takes


class Shares(NamedTuple):
    """All requests' tiles end to end, a request to each lane, each after a gap of SPLIT_START_TILES."""

    length: gl.tensor
    start: gl.tensor
    end: gl.tensor
    per_cta: gl.tensor


@gluon.jit
def tile_pipeline(number: gl.tensor) -> PipelineState:
    gl.static_assert(KV_STAGES == 4, "the phase is bit 2 of the tile's number")
    return PipelineState(
        shared_base() + STAGE_BARRIERS, gl.to_tensor(KV_STAGES), number & KV_STAGES - 1, number >> 2 & 1
    )


@gluon.jit
def wide_values(number: gl.tensor) -> gl.tensor:
    return shared_base() + (number & KV_STAGES - 1) * (2 * TILE_BYTES)


@gluon.jit
def cached_values(number: gl.tensor) -> gl.tensor:
    return shared_base() + CACHED_VALUES + (number & KV_STAGES - 1) * TILE_BYTES


@gluon.jit
def cached_keys(number: gl.tensor) -> gl.tensor:
    gl.static_assert(CACHED_KEYS % SWIZZLE_PERIOD == 0 and TILE_BYTES % SWIZZLE_PERIOD == 0, "wgmma reads them")
    return shared_base() + CACHED_KEYS + (number & 2 * KV_STAGES - 1) * TILE_BYTES


@gluon.jit
def _oldest_position(length: gl.tensor, plan: PagedPlan) -> gl.tensor:
    return gl.maximum(length - plan.window + 1, 0) if plan.window else 0


@gluon.jit
def _tile_count(length: gl.tensor, plan: PagedPlan) -> gl.tensor:
    gl.static_assert(TILE_KEYS == 1 << 6)
    return (length - _oldest_position(length, plan) + (plan.q_len + TILE_KEYS - 1)) >> 6


@gluon.jit
def even_split(buffers: PagedBuffers, plan: PagedPlan) -> KVSplit:
    cta = gl.program_id(0)
    request, index = cta // plan.splits, cta % plan.splits
    length = load_global(buffers.cache.lengths + request, True, (0,))[0]
    first, end = [_tile_count(length, plan) * edge // plan.splits for edge in (index, index + 1)]
    return KVSplit(
        request, length, _oldest_position(length, plan) + first * TILE_KEYS, end - first, cta, gl.to_tensor(0)
    )


@gluon.jit
def share_by_length(buffers: PagedBuffers, plan: PagedPlan) -> Shares:
    is_request = lane_index() < buffers.requests
    length = load_global(buffers.cache.lengths + lane_index(), is_request, (0,))[0]
    tiles = gl.where(is_request, _tile_count(length, plan), 0)
    end = warp_prefix_sum(gl.where(is_request, tiles + SPLIT_START_TILES, 0))
    return Shares(length, end - tiles, end, (shuffle(end, 31) + gl.num_programs(0) - 1) // gl.num_programs(0))


@gluon.jit
def _overlap(shares: Shares) -> tuple[gl.tensor, gl.tensor]:
    """The first tile that this CTA has of this lane's request, and how many, which may be negative."""
    first = gl.maximum(gl.program_id(0) * shares.per_cta, shares.start)
    return first - shares.start, gl.minimum((gl.program_id(0) + 1) * shares.per_cta, shares.end) - first


@gluon.jit
def has_share(shares: Shares) -> gl.tensor:
    return _overlap(shares)[1] > 0


@gluon.jit
def shared_split(request: gl.tensor, first_number: gl.tensor, shares: Shares, plan: PagedPlan) -> KVSplit:
    first, tiles = _overlap(shares)
    length = shuffle(shares.length, request)
    first_position = _oldest_position(length, plan) + shuffle(first, request) * TILE_KEYS
    return KVSplit(request, length, first_position, shuffle(tiles, request), gl.program_id(0) + request, first_number)


@gluon.jit
def slots_of(request: gl.tensor, shares: Shares, plan: PagedPlan) -> tuple[gl.tensor, gl.tensor]:
    """The first mailbox slot of a request's splits, and their number."""
    if plan.splits:
        first, count = request * plan.splits, plan.splits
    else:
        first_cta, last_cta = shares.start // shares.per_cta, (shares.end - 1) // shares.per_cta
        first, count = shuffle(first_cta, request) + request, shuffle(last_cta - first_cta + 1, request)
    return first, count
