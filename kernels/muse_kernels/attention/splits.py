"""How the decode and verify kernels share a request's keys out among CTAs, and the buffers that they have in common.

Keys are cut into tiles from the newest back, so the new tokens are always in the first tile of the first split.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.problem import (
    HEAD_DIM,
    PART_WORDS,
    AttentionRule,
    PagedCache,
    cached_tokens,
    rope_frequencies,
)
from muse_kernels.attention.shares import queue_up
from muse_kernels.hopper.memory import load_global
from muse_kernels.hopper.scratch import zeroed_scratch
from muse_kernels.hopper.threads import lane_index, shuffle, sync_warp

KV_HEADS = gl.constexpr(2)
Q_HEADS = gl.constexpr(16)
QKV_WIDTH = gl.constexpr(2304)
ROW_BYTES = gl.constexpr(128)  # A row of a cache has both KV heads of one token.
MOST_BALANCED_REQUESTS = 32  # one to a lane


class Splitting(NamedTuple):
    splits: int  # as in SplitPlan
    is_cluster: bool = False

    @property
    def cluster(self) -> int:
        """Counts the CTAs in each of the launch's clusters."""
        return self.splits if self.is_cluster else 1


class SplitPlan(NamedTuple):
    q_len: gl.constexpr
    window: gl.constexpr
    tile_keys: gl.constexpr
    new_keys: gl.constexpr  # the places that the first tile keeps for new tokens
    splits: gl.constexpr  # CTAs for each request; 0 shares all of them out by the requests' lengths
    is_cluster: gl.constexpr  # A request's CTAs form a cluster, and so need no mailbox.
    restart: gl.constexpr  # in tiles: what starting on another request costs a CTA


class SplitBuffers(NamedTuple):
    qkv: torch.Tensor
    cache: PagedCache
    frequencies: torch.Tensor
    parts: torch.Tensor  # a mailbox of FP16 pairs, `[slots, q_len * 16 heads, 32]`
    lse: torch.Tensor  # a mailbox of FP32, `[slots, q_len * 16 heads]`
    out: torch.Tensor
    score_scale: float
    requests: int
    most_pages: int


class KVSplit(NamedTuple):
    """Consecutive tiles of one request's keys."""

    request: gl.tensor
    length: gl.tensor  # the request's cached tokens
    first_tile: gl.tensor
    tiles: gl.tensor
    slot: gl.tensor  # in the mailbox


class Shares(NamedTuple):
    """All requests' tiles end to end, a request to each lane, each after a gap for the restart."""

    length: gl.tensor
    start: gl.tensor
    end: gl.tensor
    per_cta: gl.tensor


def split_buffers(qkv: torch.Tensor, cache: PagedCache, rule: AttentionRule, ctas: int) -> SplitBuffers:
    requests, q_len, _ = qkv.shape
    heads = (ctas + MOST_BALANCED_REQUESTS) * q_len * Q_HEADS.value
    mailbox = zeroed_scratch(heads * (PART_WORDS.value + 1), qkv.device)
    return SplitBuffers(
        qkv=qkv,
        cache=cache,
        frequencies=rope_frequencies(rule.rope_theta, HEAD_DIM.value, qkv.device),
        parts=mailbox,
        lse=mailbox[heads * PART_WORDS.value :],
        out=qkv.new_empty(requests, q_len, Q_HEADS.value * HEAD_DIM.value),
        score_scale=rule.scale_in_bits,
        requests=requests,
        most_pages=cache.page_table.shape[1],
    )


def most_cached_keys(cache: PagedCache, rule: AttentionRule) -> int:
    return rule.window - 1 if rule.window else cache.page_table.shape[1] * cache.k.shape[1]


@gluon.jit
def _seen_keys(length: gl.tensor, plan: SplitPlan) -> gl.tensor:
    return (gl.minimum(length, plan.window - 1) if plan.window else length) + plan.new_keys


@gluon.jit
def _tile_count(length: gl.tensor, plan: SplitPlan) -> gl.tensor:
    return ((_seen_keys(length, plan) + (plan.tile_keys - 1)).to(gl.uint32) // plan.tile_keys).to(gl.int32)


@gluon.jit
def end_age(split: KVSplit, plan: SplitPlan) -> gl.tensor:
    """Returns the age just past the split's oldest key. The key of age `new_keys` is the newest in the cache."""
    return gl.minimum((split.first_tile + split.tiles) * plan.tile_keys, _seen_keys(split.length, plan))


@gluon.jit
def cta_request(plan: SplitPlan) -> gl.tensor:
    """Returns this CTA's request, where every request has the same number of splits."""
    return (gl.program_id(0).to(gl.uint32) // plan.splits).to(gl.int32)


@gluon.jit
def split_index(plan: SplitPlan) -> gl.tensor:
    """Returns this CTA's place among those of its request."""
    return (gl.program_id(0).to(gl.uint32) % plan.splits).to(gl.int32)


@gluon.jit
def _even_split(length: gl.tensor, plan: SplitPlan) -> KVSplit:
    """Returns this CTA's split. The rounding makes the first split a long one, since it has fewer keys to load."""
    index = split_index(plan).to(gl.uint32)
    tiles = _tile_count(length, plan).to(gl.uint32)
    first, end = [((tiles * edge + (plan.splits - 1)) // plan.splits).to(gl.int32) for edge in (index, index + 1)]
    return KVSplit(cta_request(plan), length, first, end - first, gl.program_id(0))


@gluon.jit
def share_by_length(buffers: SplitBuffers, plan: SplitPlan) -> Shares:
    is_request = lane_index() < buffers.requests
    length = cached_tokens(load_global(buffers.cache.lengths + lane_index(), is_request, (0,))[0])
    tiles = gl.where(is_request, _tile_count(length, plan), 0)
    queue = queue_up((gl.where(is_request, tiles + plan.restart, 0),), gl.num_programs(0))
    return Shares(length, queue.ends[0] - tiles, queue.ends[0], queue.share_steps)


@gluon.jit
def _overlap(shares: Shares) -> tuple[gl.tensor, gl.tensor]:
    """Returns the first tile that this CTA has of this lane's request, and how many, which may be negative."""
    first = gl.maximum(gl.program_id(0) * shares.per_cta, shares.start)
    return first - shares.start, gl.minimum((gl.program_id(0) + 1) * shares.per_cta, shares.end) - first


@gluon.jit
def has_share(shares: Shares) -> gl.tensor:
    return _overlap(shares)[1] > 0


@gluon.jit
def _shared_split(request: gl.tensor, shares: Shares) -> KVSplit:
    first, tiles = [shuffle(value, request) for value in _overlap(shares)]
    return KVSplit(request, shuffle(shares.length, request), first, tiles, gl.program_id(0) + request)


@gluon.jit
def split_of(request: gl.tensor, shares: Shares, buffers: SplitBuffers, plan: SplitPlan) -> KVSplit:
    """Returns this CTA's split of the request. Earlier loads are on their way while it waits for the length."""
    if plan.splits:
        sync_warp()  # or the assembler would wait for the length before it issues them
        length = load_global(buffers.cache.lengths + request, True, (0,))[0]
        split = _even_split(cached_tokens(length), plan)
    else:
        split = _shared_split(request, shares)
    return split


@gluon.jit
def slots_of(request: gl.tensor, shares: Shares, plan: SplitPlan) -> tuple[gl.tensor, gl.tensor]:
    """Returns the first mailbox slot of a request's splits, and their number."""
    if plan.splits:
        first, count = request * plan.splits, plan.splits
    else:
        first_cta = shares.start // shares.per_cta
        last_cta = (shares.end - 1) // shares.per_cta
        first = shuffle(first_cta, request) + request
        count = shuffle(last_cta - first_cta + 1, request)
    return first, count
