"""The consumers attend to one split of a request's keys, and post its part of the result."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.paged.plan import (
    LOAD_THREADS,
    MMA_BARRIER,
    MMA_THREADS,
    PAIR_THREADS,
    PING_PONG_BARRIERS,
    PREPARED_BARRIER,
    Q_HEADS,
    TILE_BYTES,
    TILE_KEYS,
    KVSplit,
    PagedBuffers,
    PagedPlan,
    cached_keys,
    tile_pipeline,
    wide_values,
)
from muse_kernels.attention.paged.softmax import (
    SoftmaxState,
    exponents_of,
    raise_reference,
    rescale,
    row_scores,
    softmax_weights,
    would_overflow,
)
from muse_kernels.attention.paged.tokens import RawToken, prepare_new_token, query_rows
from muse_kernels.attention.problem import GROUP, HEAD_DIM, NO_SCORE, PART_WORDS
from muse_kernels.hopper.barriers import release, wait_full
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import (
    ldmatrix,
    load_global,
    load_shared,
    post_words,
    prefetch_l2,
    shared_base,
    store_shared,
)
from muse_kernels.hopper.numbers import fast_log2, fast_reciprocal, pack_fp16
from muse_kernels.hopper.threads import (
    as_float,
    as_word,
    asm_volatile,
    bar_sync,
    lane_index,
    no_unroll,
    pinned,
    thread_index,
    warp_index,
    warp_reduce_sum,
    zero_registers,
)
from muse_kernels.hopper.wgmma import wgmma_e4m3, wgmma_f16


@gluon.jit
def _has_rows(warp: gl.tensor, plan: PagedPlan) -> gl.tensor:
    """A single token fills one warp's rows. Each warpgroup picks another warp, and so another scheduler."""
    return warp & 3 == warp >> 2 if plan.q_len == 1 else True


@gluon.jit
def _wait_for_turn(tile: gl.tensor, warp: gl.tensor, plan: PagedPlan) -> None:
    """The pairs take turns at the exponentials. Left alone they fall into step, and then leave that unit idle."""
    if plan.q_len > 1:
        asm_volatile("@$3 bar.sync $1, $2;", ",r,n,b", (PING_PONG_BARRIERS + (warp >> 3), MMA_THREADS, tile > 0))


@gluon.jit
def _pass_turn(tile: gl.tensor, warp: gl.tensor, split: KVSplit, first_sum: gl.tensor, plan: PagedPlan) -> None:
    """No total has these bits. The test holds the assembler back until the first row's exponentials are done."""
    if plan.q_len > 1:
        is_awaited = (tile + 1 < split.tiles) & (as_word(first_sum) != -0x7FFFFFFF)
        asm_volatile(
            "@$3 bar.arrive $1, $2;", ",r,n,b", (PING_PONG_BARRIERS + 1 - (warp >> 3), MMA_THREADS, is_awaited)
        )


@gluon.jit
def _attention_mainloop(split: KVSplit, warp: gl.tensor, scale: gl.tensor, plan: PagedPlan) -> SoftmaxState:
    ROWS: gl.constexpr = 1 if plan.q_len == 1 else 2
    kv_head, queries = warp >> 2 & 1, pinned(query_rows(plan))
    state = SoftmaxState([gl.to_tensor(NO_SCORE) for _ in indices(ROWS)], zero_registers(ROWS), zero_registers(32))
    for tile in range(((warp >> 3) - split.first_number) & 1, split.tiles, 2):
        no_unroll()
        # The queries are loaded anew each time: ptxas 12.8 overwrites an A operand that is kept across the loop.
        number, a = split.first_number + tile, ldmatrix(queries) + ldmatrix(queries + 32)
        wait_full(tile_pipeline(number), True)
        products = wgmma_e4m3(a, cached_keys(number) + kv_head * HEAD_DIM)
        weights = [gl.to_tensor(0) for _ in indices(16)]
        if _has_rows(warp, plan):
            scores = row_scores(products, split.first_position + tile * TILE_KEYS, split, plan)
            exponents, state = exponents_of(scores, scale, state, tile < 2)
            overflows = would_overflow(exponents)
            _wait_for_turn(tile, warp, plan)  # before the branch, above which the assembler cannot move exponentials
            if overflows:
                exponents, state = raise_reference(exponents, state)
            weights, state = softmax_weights(exponents, state)
            _pass_turn(tile, warp, split, state.row_sum[0], plan)
        acc = wgmma_f16(state.acc, weights, wide_values(number) + kv_head * TILE_BYTES)
        state = SoftmaxState(state.reference, state.row_sum, acc)
        release(tile_pipeline(number))
    return state


@gluon.jit
def _post_part(state: SoftmaxState, split: KVSplit, warp: gl.tensor, buffers: PagedBuffers, plan: PagedPlan) -> None:
    """Lane t of a row posts words 8t to 8t + 7: its two channels of every eight."""
    draft = 0 if plan.q_len == 1 else (warp & 3) * 2
    first = (split.slot * plan.q_len + draft) * Q_HEADS + (warp >> 2 & 1) * GROUP + (lane_index() >> 2)
    for row in gl.static_range(len(state.row_sum)):
        total, head = gl.maximum(warp_reduce_sum(state.row_sum[row], 2), 1e-30), first + row * Q_HEADS
        inverse = fast_reciprocal(total)
        for half in gl.static_range(2):
            acc = [state.acc[16 * half + i // 2 * 4 + 2 * row + i % 2] * inverse for i in indices(8)]
            slots = buffers.parts + (head * PART_WORDS + (lane_index() & 3) * 8 + 4 * half)
            post_words(slots, [pack_fp16(acc[2 * i], acc[2 * i + 1]) for i in indices(4)], True)
        row_lse = state.reference[row] + fast_log2(total)
        post_words(buffers.lse + head, (as_word(row_lse),), lane_index() & 3 == 0)


@gluon.jit
def _merge_pairs_and_post(
    state: SoftmaxState, split: KVSplit, warp: gl.tensor, buffers: PagedBuffers, plan: PagedPlan
) -> None:
    """The second pair hands its state to the first through the FP16 values' ring, which is idle now."""
    ROWS: gl.constexpr = len(state.row_sum)
    PITCH: gl.constexpr = 16 * PAIR_THREADS
    own = shared_base() + 16 * (thread_index() & (128 + 31 if plan.q_len == 1 else PAIR_THREADS - 1))
    bar_sync(MMA_BARRIER, MMA_THREADS)
    if (warp >= 8) & _has_rows(warp, plan):
        for i in gl.static_range(8):
            store_shared(own + i * PITCH, [as_word(state.acc[4 * i + j]) for j in indices(2 * ROWS)], True)
        store_shared(own + 8 * PITCH, [as_word(value) for value in state.reference + state.row_sum], True)
    bar_sync(MMA_BARRIER, MMA_THREADS)
    if (warp < 8) & _has_rows(warp, plan):
        theirs = [[as_float(word) for word in load_shared(own + i * PITCH, 2 * ROWS)] for i in indices(9)]
        reference = [gl.maximum(state.reference[row], theirs[8][row]) for row in indices(ROWS)]
        ours = rescale(state, reference)
        other = SoftmaxState(
            [theirs[8][row] for row in indices(ROWS)],
            [theirs[8][ROWS + row] for row in indices(ROWS)],
            [theirs[i // 4][i % (2 * ROWS)] for i in indices(32)],
        )
        other = rescale(other, reference)
        total = [ours.row_sum[row] + other.row_sum[row] for row in indices(ROWS)]
        acc = [ours.acc[i] + other.acc[i] for i in indices(32)]
        _post_part(SoftmaxState(reference, total, acc), split, warp, buffers, plan)


@gluon.jit
def attend_and_post(split: KVSplit, raw: RawToken, buffers: PagedBuffers, plan: PagedPlan) -> None:
    HEADS: gl.constexpr = plan.q_len * Q_HEADS
    warp, key_scale = warp_index(), load_global(buffers.cache.key_scale, True, (0,))[0]
    # A mailbox that is read before it is written would otherwise come from memory, late.
    prefetch_l2(buffers.lse + (split.slot * HEADS + 8 * thread_index()), 8 * thread_index() < HEADS)
    prefetch_l2(buffers.parts + (split.slot * HEADS * PART_WORDS + 8 * thread_index()), thread_index() < 4 * HEADS)
    prepare_new_token(raw, split, buffers, plan)
    bar_sync(PREPARED_BARRIER, MMA_THREADS + LOAD_THREADS)
    state = _attention_mainloop(split, warp, buffers.score_scale * as_float(key_scale), plan)
    _merge_pairs_and_post(state, split, warp, buffers, plan)
