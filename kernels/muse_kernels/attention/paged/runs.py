"""A CTA attends to one run of keys and posts its part of the result."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.paged.plan import (
    ATTENDER_BARRIER,
    ATTENDERS,
    LOADERS,
    PREPARED_BARRIER,
    Q_HEADS,
    TEAM_THREADS,
    TILE_BYTES,
    TILE_KEYS,
    TURN_BARRIERS,
    PagedBuffers,
    PagedPlan,
    Run,
    cached_keys,
    slot_ring,
    wide_values,
)
from muse_kernels.attention.paged.softmax import (
    Attended,
    exponents_of,
    lowered,
    rebased,
    row_scores,
    weigh,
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
    """The teams take turns at the exponentials. Left alone they fall into step, and then leave that unit idle."""
    if plan.q_len > 1:
        asm_volatile("@$3 bar.sync $1, $2;", ",r,n,b", (TURN_BARRIERS + (warp >> 3), ATTENDERS, tile > 0))


@gluon.jit
def _pass_turn(tile: gl.tensor, warp: gl.tensor, run: Run, first_total: gl.tensor, plan: PagedPlan) -> None:
    """No total has these bits. The test holds the assembler back until the first row's exponentials are done."""
    if plan.q_len > 1:
        is_awaited = (tile + 1 < run.tiles) & (as_word(first_total) != -0x7FFFFFFF)
        asm_volatile("@$3 bar.arrive $1, $2;", ",r,n,b", (TURN_BARRIERS + 1 - (warp >> 3), ATTENDERS, is_awaited))


@gluon.jit
def _attend_to_tiles(run: Run, warp: gl.tensor, scale: gl.tensor, plan: PagedPlan) -> Attended:
    ROWS: gl.constexpr = 1 if plan.q_len == 1 else 2
    kv_head, queries = warp >> 2 & 1, pinned(query_rows(plan))
    attended = Attended([gl.to_tensor(NO_SCORE) for _ in indices(ROWS)], zero_registers(ROWS), zero_registers(32))
    for tile in range(((warp >> 3) - run.first_number) & 1, run.tiles, 2):
        no_unroll()
        # The queries are loaded anew each time: ptxas 12.8 overwrites an A operand that is kept across the loop.
        number, a = run.first_number + tile, ldmatrix(queries) + ldmatrix(queries + 32)
        wait_full(slot_ring(number), True)
        products = wgmma_e4m3(a, cached_keys(number) + kv_head * HEAD_DIM)
        weights = [gl.to_tensor(0) for _ in indices(16)]
        if _has_rows(warp, plan):
            scores = row_scores(products, run.first_position + tile * TILE_KEYS, run, plan)
            exponents, attended = exponents_of(scores, scale, attended, tile < 2)
            overflows = would_overflow(exponents)
            _wait_for_turn(tile, warp, plan)  # before the branch, above which the assembler cannot move exponentials
            if overflows:
                exponents, attended = lowered(exponents, attended)
            weights, attended = weigh(exponents, attended)
            _pass_turn(tile, warp, run, attended.total[0], plan)
        sums = wgmma_f16(attended.sums, weights, wide_values(number) + kv_head * TILE_BYTES)
        attended = Attended(attended.reference, attended.total, sums)
        release(slot_ring(number))
    return attended


@gluon.jit
def _post_part(attended: Attended, run: Run, warp: gl.tensor, buffers: PagedBuffers, plan: PagedPlan) -> None:
    """Lane t of a row posts words 8t to 8t + 7: its two channels of every eight."""
    draft = 0 if plan.q_len == 1 else (warp & 3) * 2
    first = (run.slot * plan.q_len + draft) * Q_HEADS + (warp >> 2 & 1) * GROUP + (lane_index() >> 2)
    for row in gl.static_range(len(attended.total)):
        total, head = gl.maximum(warp_reduce_sum(attended.total[row], 2), 1e-30), first + row * Q_HEADS
        inverse = fast_reciprocal(total)
        for half in gl.static_range(2):
            sums = [attended.sums[16 * half + i // 2 * 4 + 2 * row + i % 2] * inverse for i in indices(8)]
            slots = buffers.parts + (head * PART_WORDS + (lane_index() & 3) * 8 + 4 * half)
            post_words(slots, [pack_fp16(sums[2 * i], sums[2 * i + 1]) for i in indices(4)], True)
        log_sum = attended.reference[row] + fast_log2(total)
        post_words(buffers.log_sums + head, (as_word(log_sum),), lane_index() & 3 == 0)


@gluon.jit
def _join_teams_and_post(attended: Attended, run: Run, warp: gl.tensor, buffers: PagedBuffers, plan: PagedPlan) -> None:
    """The second team hands its state to the first through the FP16 values' ring, which is idle now."""
    ROWS: gl.constexpr = len(attended.total)
    PITCH: gl.constexpr = 16 * TEAM_THREADS
    own = shared_base() + 16 * (thread_index() & (128 + 31 if plan.q_len == 1 else TEAM_THREADS - 1))
    bar_sync(ATTENDER_BARRIER, ATTENDERS)
    if (warp >= 8) & _has_rows(warp, plan):
        for i in gl.static_range(8):
            store_shared(own + i * PITCH, [as_word(attended.sums[4 * i + j]) for j in indices(2 * ROWS)], True)
        store_shared(own + 8 * PITCH, [as_word(value) for value in attended.reference + attended.total], True)
    bar_sync(ATTENDER_BARRIER, ATTENDERS)
    if (warp < 8) & _has_rows(warp, plan):
        theirs = [[as_float(word) for word in load_shared(own + i * PITCH, 2 * ROWS)] for i in indices(9)]
        reference = [gl.maximum(attended.reference[row], theirs[8][row]) for row in indices(ROWS)]
        ours = rebased(attended, reference)
        other = Attended(
            [theirs[8][row] for row in indices(ROWS)],
            [theirs[8][ROWS + row] for row in indices(ROWS)],
            [theirs[i // 4][i % (2 * ROWS)] for i in indices(32)],
        )
        other = rebased(other, reference)
        total = [ours.total[row] + other.total[row] for row in indices(ROWS)]
        sums = [ours.sums[i] + other.sums[i] for i in indices(32)]
        _post_part(Attended(reference, total, sums), run, warp, buffers, plan)


@gluon.jit
def attend_and_post(run: Run, raw: RawToken, buffers: PagedBuffers, plan: PagedPlan) -> None:
    HEADS: gl.constexpr = plan.q_len * Q_HEADS
    warp, key_scale = warp_index(), load_global(buffers.cache.key_scale, True, (0,))[0]
    # A mailbox that is read before it is written would otherwise come from memory, late.
    prefetch_l2(buffers.log_sums + (run.slot * HEADS + 8 * thread_index()), 8 * thread_index() < HEADS)
    prefetch_l2(buffers.parts + (run.slot * HEADS * PART_WORDS + 8 * thread_index()), thread_index() < 4 * HEADS)
    prepare_new_token(raw, run, buffers, plan)
    bar_sync(PREPARED_BARRIER, ATTENDERS + LOADERS)
    attended = _attend_to_tiles(run, warp, buffers.score_scale * as_float(key_scale), plan)
    _join_teams_and_post(attended, run, warp, buffers, plan)
