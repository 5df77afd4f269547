"""The activations of a large batch, laid out tile by tile as wgmma reads them.

A tile has its routes rounded up to groups of eight. It is stored as a block for every 64 channels,
with a swizzled row of 128 bytes for each route, so one bulk copy fetches a step. The weights give a
lane 16 adjacent channels, where wgmma gives it a word of every vector. So a row's 32 words are
transposed: word 8t + c becomes word t of vector c.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_global, store_global
from muse_kernels.hopper.threads import ballot, bfind, lane_index, no_unroll, shuffle, thread_index
from muse_kernels.hopper.wgmma import swizzle_128b
from muse_kernels.moe.stream.plan import TOP_K, StreamBuffers, StreamPlan, tile_rows
from muse_kernels.moe.stream.schedule import Schedule, rank_in_expert


@gluon.jit
def place_in_tile(row: gl.tensor, rows: gl.tensor, word: gl.tensor) -> gl.tensor:
    """Where a route's pair of channels lies, counted in BF16 values from the tile's start."""
    return (word >> 5) * rows * 64 + (swizzle_128b(row, word) >> 1) + (word >> 3 & 3) * 2


@gluon.jit
def gather_tokens(schedule: Schedule, buffers: StreamBuffers, plan: StreamPlan) -> None:
    """Copies this CTA's share of the tokens into the tiles of their routes, a vector to a thread."""
    word = (thread_index() >> 3) * 32 + (thread_index() & 7)
    has_words = 2 * word < plan.hidden
    for token in range(gl.program_id(0), buffers.tokens, gl.num_programs(0)):
        no_unroll()
        expert = load_global(buffers.routes.ids + token * TOP_K + lane_index(), lane_index() < TOP_K, (-1,))[0]
        words = [
            load_global(buffers.x + (token * plan.hidden + 2 * word + 16 * t), has_words, (0,))[0] for t in indices(4)
        ]
        rank = rank_in_expert(token, expert & 31, plan)
        row = rank % plan.tile
        first_route = shuffle(schedule.first_route, expert & 31) + rank - row
        rows = tile_rows(gl.minimum(shuffle(schedule.routes, expert & 31) - rank + row, plan.tile))
        pending = ballot((expert >= 0) & (expert < plan.experts))
        while pending != 0:
            no_unroll()
            lane = bfind(pending)
            place = place_in_tile(shuffle(row, lane), shuffle(rows, lane), word)
            store_global(buffers.gathered + (shuffle(first_route, lane) * plan.hidden + place), words, has_words)
            pending ^= 1 << lane
