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
from muse_kernels.hopper.threads import Registers, ballot, bfind, no_unroll, shuffle, thread_index
from muse_kernels.hopper.wgmma import swizzle_128b
from muse_kernels.moe.stream.plan import CONSUMER_THREADS, StreamBuffers, StreamPlan, tile_rows
from muse_kernels.moe.stream.routes import token_routes
from muse_kernels.moe.stream.schedule import Schedule


@gluon.jit
def place_in_tile(row: gl.tensor, rows: gl.tensor, word: gl.tensor) -> gl.tensor:
    """Returns where a route's pair of channels lies, counted in BF16 values from the tile's start."""
    return (word >> 5) * rows * 64 + (swizzle_128b(row, word) >> 1) + (word >> 3 & 3) * 2


@gluon.jit
def _copy_to_tiles(
    token: gl.tensor, word: gl.tensor, words: Registers, schedule: Schedule, buffers: StreamBuffers, plan: StreamPlan
) -> None:
    lane_route = token_routes(token, schedule, buffers, plan)
    row = lane_route.rank % plan.tile
    routes = gl.minimum(lane_route.routes - lane_route.rank + row, plan.tile)
    first_route = lane_route.first_route + lane_route.rank - row
    pending = ballot((lane_route.rank >= 0) & (routes > plan.plain_routes))
    while pending != 0:
        no_unroll()
        lane = bfind(pending)
        place = place_in_tile(shuffle(row, lane), shuffle(tile_rows(routes), lane), word)
        target = buffers.gathered + (shuffle(first_route, lane) * plan.padded_hidden + place)
        store_global(target, words, 2 * word < plan.padded_hidden)
        pending ^= 1 << lane


@gluon.jit
def _gather_vector(word: gl.tensor, schedule: Schedule, buffers: StreamBuffers, plan: StreamPlan) -> None:
    """Two tokens are loaded at once, because a later load would wait behind the weights."""
    for first in range(gl.program_id(0), buffers.tokens, 2 * gl.num_programs(0)):
        no_unroll()
        tokens = first, first + gl.num_programs(0)
        exists = [(token < buffers.tokens) & (2 * word < plan.hidden) for token in tokens]
        rows = [buffers.x + (token * plan.hidden + 2 * word) for token in tokens]
        words = [[load_global(rows[i] + 16 * t, exists[i], (0,))[0] for t in indices(4)] for i in indices(2)]
        for i in gl.static_range(2):
            if tokens[i] < buffers.tokens:
                _copy_to_tiles(tokens[i], word, words[i], schedule, buffers, plan)


@gluon.jit
def gather_tokens(schedule: Schedule, buffers: StreamBuffers, plan: StreamPlan) -> None:
    """Copies this CTA's share of the tokens into the tiles of their routes, a vector to a thread at a time."""
    for first in gl.static_range(0, plan.hidden // 2, 4 * CONSUMER_THREADS):
        _gather_vector(first + (thread_index() >> 3) * 32 + (thread_index() & 7), schedule, buffers, plan)
