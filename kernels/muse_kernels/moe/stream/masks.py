"""The routing, as a bit mask of tokens for each expert.

Every CTA works it out for itself in shared memory, which is quicker than waiting for one that did.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_global, load_shared, shared_base, store_shared
from muse_kernels.hopper.threads import (
    Registers,
    asm_volatile,
    lane_index,
    lanes_below,
    popc,
    sync_warp,
    thread_index,
)
from muse_kernels.moe.problem import BANK_EXPERTS
from muse_kernels.moe.stream.plan import CONSUMER_THREADS, StreamBuffers, StreamPlan


@gluon.jit
def load_route_ids(buffers: StreamBuffers, plan: StreamPlan) -> Registers:
    LOADS: gl.constexpr = (32 * plan.mask_words * plan.top_k + CONSUMER_THREADS - 1) // CONSUMER_THREADS
    routes = [thread_index() + i * CONSUMER_THREADS for i in indices(LOADS)]
    return [
        load_global(buffers.routes.ids + r, r < buffers.tokens * plan.top_k, (-1,), "ld.relaxed.gpu.global")[0]
        for r in routes
    ]


@gluon.jit
def _mask_address(expert: gl.tensor, word: gl.tensor, plan: StreamPlan) -> gl.tensor:
    return shared_base() + plan.masks + word * (4 * BANK_EXPERTS * plan.banks) + expert * 4


@gluon.jit
def clear_masks(plan: StreamPlan) -> None:
    WORDS: gl.constexpr = BANK_EXPERTS * plan.banks * plan.mask_words
    for first in gl.static_range(0, WORDS, CONSUMER_THREADS):
        store_shared(shared_base() + plan.masks + 4 * (first + thread_index()), (0,), thread_index() < WORDS - first)


@gluon.jit
def mark_routes(ids: Registers, plan: StreamPlan) -> None:
    for i in gl.static_range(len(ids)):
        token = ((thread_index() + i * CONSUMER_THREADS).to(gl.uint32) // plan.top_k).to(gl.int32)
        mask = _mask_address(ids[i], token >> 5, plan)
        is_local = (ids[i] >= 0) & (ids[i] < plan.experts)
        asm_volatile("@$3 red.shared.or.b32 [$1], $2;", ",r,r,b", (mask, 1 << (token & 31), is_local))


@gluon.jit
def _token_mask(expert: gl.tensor, word: gl.tensor, plan: StreamPlan) -> gl.tensor:
    return load_shared(_mask_address(expert, word, plan), 1)[0]


@gluon.jit
def count_routes(expert: gl.tensor, plan: StreamPlan) -> gl.tensor:
    routes = 0
    for word in gl.static_range(plan.mask_words):
        routes += popc(_token_mask(expert, word, plan))
    return routes


@gluon.jit
def tile_tokens(
    expert: gl.tensor, first_rank: gl.tensor, routes: gl.tensor, columns: Registers, plan: StreamPlan
) -> Registers:
    """Finds the tokens in these columns of a tile, which has `routes` of the expert's routes from `first_rank` on."""
    tokens = shared_base() + plan.tile_tokens
    first_column = -first_rank
    for word in gl.static_range(plan.mask_words):
        mask = _token_mask(expert, word, plan)
        lane_column = first_column + lanes_below(mask)
        is_in_tile = (mask >> lane_index() & 1 == 1) & (lane_column >= 0) & (lane_column < routes)
        store_shared(tokens + 4 * lane_column, (32 * word + lane_index(),), is_in_tile)
        first_column += popc(mask)
    sync_warp()
    return [load_shared(tokens + 4 * wanted, 1)[0] for wanted in columns]


@gluon.jit
def rank_in_expert(token: gl.tensor, expert: gl.tensor, plan: StreamPlan) -> gl.tensor:
    """Returns the token's place among the expert's routes, or -1 if it has no route to that expert."""
    mask = _token_mask(expert, token >> 5, plan)
    rank = popc(mask & (1 << (token & 31)) - 1)
    for word in gl.static_range(plan.mask_words - 1):
        rank += gl.where(word < token >> 5, popc(_token_mask(expert, word, plan)), 0)
    return gl.where(mask >> (token & 31) & 1 == 1, rank, -1)
