"""Before the GEMM, ranks each token's routes and reorders its channels. After it, sums each token's rows."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices, padded
from muse_kernels.hopper.launch import grid_dependency_sync
from muse_kernels.hopper.memory import load_global, store_global
from muse_kernels.hopper.threads import asm_volatile, ballot, lane_index, no_unroll, thread_index
from muse_kernels.moe.grouped.tiles import ROUTE_COUNTS, counter_words
from muse_kernels.moe.problem import POST_NORM_EPSILON

PASS_WORDS = gl.constexpr(512)  # Four warps copy this many at a time, a vector to a thread.
PASSES_AT_ONCE = gl.constexpr(4)
SUMMED_CHANNELS = 1024  # by one program, where no post-norm needs the whole row


@gluon.jit
def _next_rank(counter: gl.tensor, guard: gl.tensor) -> gl.tensor:
    """Adds one to this lane's counter. The result is the count before, or -1 where `guard` is false."""
    return asm_volatile("mov.b32 $0, -1; @$2 atom.relaxed.gpu.global.add.u32 $0, [$1], 1;", ",l,b", (counter, guard))


@gluon.jit
def stage_token_kernel(
    x: gl.tensor,
    ids: gl.tensor,
    counters: gl.tensor,
    ranks: gl.tensor,
    staged: gl.tensor,
    EXPERTS: gl.constexpr,
    TOP_K: gl.constexpr,
    HIDDEN: gl.constexpr,
    PITCH: gl.constexpr,
) -> None:
    """A rank is a route's place among its expert's. The order varies from run to run, but no result depends on it."""
    gl.static_assert(4 * 32 * gl.num_warps() == PASS_WORDS)
    token = gl.program_id(0)
    is_ranker = thread_index() < TOP_K
    route = token * TOP_K + lane_index()
    source_word = (thread_index() >> 3) * 32 + (thread_index() & 7)
    target_word = 4 * thread_index()
    grid_dependency_sync()
    expert = load_global(ids + route, lane_index() < TOP_K, (-1,))[0]
    is_local = (expert >= 0) & (expert < EXPERTS)
    rank = _next_rank(counters + ROUTE_COUNTS + expert, is_local & is_ranker)
    if ballot(is_local) != 0:
        for first in range(0, PITCH // 2, PASSES_AT_ONCE * PASS_WORDS):
            no_unroll()
            starts = [first + i * PASS_WORDS for i in indices(PASSES_AT_ONCE)]
            channels = [2 * (start + source_word) for start in starts]
            vectors = [
                [load_global(x + (token * HIDDEN + channel + 16 * t), channel < HIDDEN, (0,))[0] for t in indices(4)]
                for channel in channels
            ]
            for i in gl.static_range(PASSES_AT_ONCE):
                store_global(staged + (token * PITCH + 2 * (starts[i] + target_word)), vectors[i], channels[i] < PITCH)
    store_global(ranks + route, (rank,), is_ranker)


@triton.jit
def sum_routes_kernel(
    y: tl.tensor,
    rows: tl.tensor,
    route_weights: tl.tensor,
    gain: tl.tensor,
    counters: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    CHANNELS: tl.constexpr,
    NORM_WIDTH: tl.constexpr,
) -> None:
    """Works out some channels of one token's post-norms and weighted sum.

    Also zeroes the counters for the next call.
    """
    token = tl.program_id(0)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    grid_dependency_sync()
    if token + tl.program_id(1) == 0:
        word = tl.arange(0, padded(counter_words(EXPERTS)))
        tl.store(counters + word, 0, word < counter_words(EXPERTS))
    total = tl.zeros([CHANNELS], tl.float32)
    if NORM_WIDTH:
        for route in range(token * TOP_K, (token + 1) * TOP_K):
            row = tl.load(rows + route)
            if row >= 0:
                z = tl.load(y + row * HIDDEN + channel, channel < HIDDEN, 0.0).to(tl.float32)
                z *= tl.load(gain + channel, channel < HIDDEN, 0.0)
                total += tl.load(route_weights + route) * tl.rsqrt(tl.sum(z * z) / NORM_WIDTH + POST_NORM_EPSILON) * z
    else:
        for slot in tl.static_range(TOP_K):  # with no branch, so that all the rows are on their way at once
            row = tl.load(rows + token * TOP_K + slot)
            factor = tl.load(route_weights + token * TOP_K + slot)
            z = tl.load(y + row * HIDDEN + channel, (row >= 0) & (channel < HIDDEN), 0.0, eviction_policy="evict_first")
            total += tl.where(row >= 0, factor, 0.0) * z.to(tl.float32)
    tl.store(out + token * HIDDEN + channel, total, channel < HIDDEN)
