"""The consumers attend to one split of a request's keys, and post its part of the result."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.combine import prefetch_gating
from muse_kernels.attention.parts import Sums, as_words, merged, normalised
from muse_kernels.attention.posting import PartPlace, post_channels, post_lse, prepare_to_post
from muse_kernels.attention.problem import GROUP, HEAD_DIM
from muse_kernels.attention.splits import Q_HEADS, KVSplit, SplitBuffers, SplitPlan
from muse_kernels.attention.verify.plan import (
    LOAD_THREADS,
    MMA_THREADS,
    PAIR_THREADS,
    PREPARED_BARRIER,
    SWAP_BARRIER,
    SWAP_PITCH,
    SWAPPED_ROWS,
    TILE_BYTES,
    VERIFY_COMBINE_AT,
    VerifyPlan,
    cached_keys,
    tile_pipeline,
    tile_position,
    wide_values,
)
from muse_kernels.attention.verify.softmax import (
    SoftmaxState,
    empty_softmax,
    level_slope,
    masked_scores,
    reference_of,
    softmax_weights,
)
from muse_kernels.attention.verify.tokens import RawToken, prepare_new_token, query_rows
from muse_kernels.hopper.barriers import fence_proxy_async, release, wait_full
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import ldmatrix, load_shared, shared_base, store_shared
from muse_kernels.hopper.numbers import fma_fp16_pairs, pack_fp16
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    as_word,
    bar_sync,
    lane_index,
    no_unroll,
    pinned,
    selected,
    shuffle,
    thread_index,
    warp_reduce_sum,
)
from muse_kernels.hopper.wgmma import wgmma_e4m3, wgmma_square


class RowPart(NamedTuple):
    """A thread's two channels of every eight, normalised and in FP16."""

    words: Registers
    lse: gl.tensor


@gluon.jit
def _verify_mainloop(
    split: KVSplit, first_number: gl.tensor, warp: gl.tensor, slope: gl.tensor, plan: VerifyPlan
) -> SoftmaxState:
    kv_head = warp >> 2 & 1
    queries = pinned(query_rows())
    state = empty_softmax()
    for tile in range(((warp >> 3) - first_number) & 1, split.tiles, 2):
        no_unroll()
        # The queries are loaded anew each time: ptxas 12.8 overwrites an A operand that is kept across the loop.
        number = first_number + tile
        a = ldmatrix(queries) + ldmatrix(queries + 32)
        wait_full(tile_pipeline(number), True)
        fence_proxy_async()  # This covers the producers' stores, since the producers have less time to spare.
        scores = wgmma_e4m3(a, cached_keys(number) + kv_head * HEAD_DIM)
        scores = masked_scores(scores, tile_position(tile, split), split, plan)
        weights, state = softmax_weights(scores, slope, state, tile < 2)
        acc = wgmma_square(state.acc, weights, wide_values(number) + kv_head * TILE_BYTES, "f16")
        state = SoftmaxState(state.offset, state.row_sum, acc)
        release(tile_pipeline(number))
    return state


@gluon.jit
def _row_part(state: SoftmaxState, ROW: gl.constexpr) -> RowPart:
    channels = [state.acc[i // 2 * 4 + 2 * ROW + i % 2] for i in indices(16)]
    part = normalised(Sums(reference_of(state.offset[ROW]), warp_reduce_sum(state.row_sum[ROW], 2), channels))
    return RowPart(as_words(part), part.best)


@gluon.jit
def _either(condition: gl.tensor, chosen: RowPart, otherwise: RowPart) -> RowPart:
    words = selected(condition, chosen.words, otherwise.words)
    return RowPart(words, gl.where(condition, chosen.lse, otherwise.lse))


@gluon.jit
def _swapped(part: RowPart) -> RowPart:
    """Swaps `part` with the thread of the other pair that has the same rows."""
    outgoing, incoming = [
        shared_base() + SWAPPED_ROWS + 16 * at for at in (thread_index(), thread_index() ^ PAIR_THREADS)
    ]
    for half in gl.static_range(2):
        store_shared(outgoing + half * SWAP_PITCH, [part.words[4 * half + i] for i in indices(4)], True)
    store_shared(outgoing + 2 * SWAP_PITCH, (as_word(part.lse),), True)
    bar_sync(SWAP_BARRIER, MMA_THREADS)
    lse = as_float(load_shared(incoming + 2 * SWAP_PITCH, 1)[0])
    return RowPart(load_shared(incoming, 4) + load_shared(incoming + SWAP_PITCH, 4), lse)


@gluon.jit
def _merged_rows(first: RowPart, second: RowPart) -> RowPart:
    """Merging unit vectors gives each part's share, so that the channels can be added two at a time in FP16."""
    one, zero = gl.to_tensor(1.0), gl.to_tensor(0.0)
    both = normalised(merged((Sums(first.lse, one, (one, zero)), Sums(second.lse, one, (zero, one)))))
    shares = [pack_fp16(share, share) for share in both.channels]
    words = [
        fma_fp16_pairs(first.words[i], shares[0], fma_fp16_pairs(second.words[i], shares[1], 0)) for i in indices(8)
    ]
    return RowPart(words, both.best)


@gluon.jit
def _merge_pairs_and_post(
    state: SoftmaxState, split: KVSplit, warp: gl.tensor, buffers: SplitBuffers, plan: SplitPlan
) -> None:
    """The first pair finishes each thread's first row, and the second pair the second."""
    pair = warp >> 3
    kv_head = warp >> 2 & 1
    first = _row_part(state, 0)
    second = _row_part(state, 1)
    part = _merged_rows(_either(pair == 0, first, second), _swapped(_either(pair == 0, second, first)))
    row = ((warp & 3) * 2 + pair) * Q_HEADS + kv_head * GROUP + (lane_index() >> 2)
    place = PartPlace(row, split.slot, shared_base() + VERIFY_COMBINE_AT)
    for half in gl.static_range(2):  # this also undoes the producers' swap of the second KV head's vectors
        words = [part.words[2 * i + half] for i in indices(4)]
        post_channels(words, (half ^ kv_head) * 16 + (lane_index() & 3) * 4, place, buffers, plan)
    post_lse(part.lse, lane_index() & 3 == 0, place, buffers, plan)


@gluon.jit
def attend_and_post(
    split: KVSplit, first_number: gl.tensor, raw: RawToken, warp: gl.tensor, buffers: SplitBuffers, plan: VerifyPlan
) -> None:
    """`first_number` is the number of the split's first tile, among all that the CTA takes."""
    prepare_new_token(raw, split, buffers, plan)
    slope = level_slope(buffers.score_scale * as_float(shuffle(as_word(raw.cache_scale), 0)))  # lane 0 has k's scale
    bar_sync(PREPARED_BARRIER, MMA_THREADS + LOAD_THREADS)
    prefetch_gating(buffers, plan.split)
    prepare_to_post(split.slot, buffers, plan.split, gl.num_warps())
    state = _verify_mainloop(split, first_number, warp, slope, plan)
    _merge_pairs_and_post(state, split, warp, buffers, plan.split)
