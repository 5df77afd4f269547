"""Before the GEMMs, sorts the routes by expert and copies their tokens into tiles. After them, undoes that."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices, padded
from muse_kernels.hopper.launch import grid_dependency_sync
from muse_kernels.hopper.memory import load_global, store_global
from muse_kernels.hopper.threads import ballot, bfind, lane_index, no_unroll, shuffle, thread_index
from muse_kernels.moe.grouped.tiles import BANK_COUNTERS, counter_of, end_row, read_groups, tile_of_route
from muse_kernels.moe.problem import BANK_EXPERTS, POST_NORM_EPSILON
from muse_kernels.moe.stream.gathered import place_in_tile

RANKED_ROUTES = tl.constexpr(512)  # by one program
GATHERED_CHANNELS = gl.constexpr(1024)  # by four warps at a time, a vector to a thread


@triton.jit(do_not_specialize=["routes"])
def rank_kernel(
    ids: tl.tensor, ranks: tl.tensor, counters: tl.tensor, routes: tl.tensor, EXPERTS: tl.constexpr
) -> None:
    """A route's place among its expert's, or -1. The order varies from run to run, but no result depends on it."""
    route = tl.program_id(0) * RANKED_ROUTES + tl.arange(0, RANKED_ROUTES)
    grid_dependency_sync()
    expert = tl.load(ids + route, route < routes, -1)
    is_local = (expert >= 0) & (expert < EXPERTS)
    rank = tl.atomic_add(counters + counter_of(expert), 1, is_local, sem="relaxed")
    tl.store(ranks + route, tl.where(is_local, rank, -1), route < routes)


@gluon.jit
def gather_kernel(
    x: gl.tensor,
    ids: gl.tensor,
    ranks: gl.tensor,
    counters: gl.tensor,
    rows: gl.tensor,
    gathered: gl.tensor,
    TOP_K: gl.constexpr,
    HIDDEN: gl.constexpr,
    PITCH: gl.constexpr,
    BANKS: gl.constexpr,
) -> None:
    """One token, with a lane for each of its routes. `rows` gets each route's sorted row, or -1."""
    gl.static_assert(4 * 32 * gl.num_warps() * 2 == GATHERED_CHANNELS)
    token, is_slot = gl.program_id(0), lane_index() < TOP_K
    route, own_word = token * TOP_K + lane_index(), (thread_index() >> 3) * 32 + (thread_index() & 7)
    # Past the row's end, threads copy its first channels once more. In the padding they meet weights of zero.
    PARTS: gl.constexpr = (HIDDEN + GATHERED_CHANNELS - 1) // GATHERED_CHANNELS
    words = [own_word + part * (GATHERED_CHANNELS // 2) for part in indices(PARTS)]
    sources = words
    if HIDDEN % GATHERED_CHANNELS:
        words = [word % (PITCH // 2) for word in words]
        sources = [word % (HIDDEN // 2) for word in words]
    grid_dependency_sync()
    expert, rank = load_global(ids + route, is_slot, (0,))[0], load_global(ranks + route, is_slot, (-1,))[0]
    groups, pending = read_groups(counters, 0, 0), ballot(rank >= 0)
    vectors = [
        [load_global(x + (token * HIDDEN + 2 * word + 16 * t), pending != 0, (0,))[0] for t in indices(4)]
        for word in sources
    ]
    tile, row = tile_of_route(groups, expert & 31, gl.maximum(rank, 0))
    for bank in range(1, BANKS):
        no_unroll()
        groups = read_groups(counters, bank, end_row(groups))
        own_tile, own_row = tile_of_route(groups, expert & 31, gl.maximum(rank, 0))
        if expert // BANK_EXPERTS == bank:
            tile, row = own_tile, own_row
    store_global(rows + route, (gl.where(rank >= 0, tile.first_row + row, -1),), thread_index() < TOP_K)
    while pending != 0:
        no_unroll()
        lane = bfind(pending)
        start = gathered + shuffle(tile.first_row, lane) * PITCH
        within_tile, height = shuffle(row, lane), shuffle(tile.rows, lane)
        for part in gl.static_range(len(words)):
            store_global(start + place_in_tile(within_tile, height, words[part]), vectors[part], True)
        pending ^= 1 << lane


@triton.jit
def unpermute_kernel(
    y: tl.tensor,
    rows: tl.tensor,
    route_weights: tl.tensor,
    gain: tl.tensor,
    counters: tl.tensor,
    out: tl.tensor,
    top_k: tl.tensor,
    HIDDEN: tl.constexpr,
    PITCH: tl.constexpr,
    BANKS: tl.constexpr,
    NORM_WIDTH: tl.constexpr,
) -> None:
    """One token's post-norms and weighted sum. Also leaves the counters zero for the next call."""
    token, channel = tl.program_id(0), tl.arange(0, padded(HIDDEN))
    grid_dependency_sync()
    tl.store(counters + tl.arange(0, padded(BANKS) * BANK_COUNTERS), 0, token == 0)
    total = tl.zeros([padded(HIDDEN)], tl.float32)
    for route in range(token * top_k, (token + 1) * top_k):
        row = tl.load(rows + route)
        if row >= 0:
            z = tl.load(y + row * PITCH + channel, channel < HIDDEN, 0.0).to(tl.float32)
            factor = tl.load(route_weights + route)
            if NORM_WIDTH:
                z *= tl.load(gain + channel, channel < HIDDEN, 0.0)
                factor *= tl.rsqrt(tl.sum(z * z) / NORM_WIDTH + POST_NORM_EPSILON)
            total += factor * z
    tl.store(out + token * HIDDEN + channel, total, channel < HIDDEN)
