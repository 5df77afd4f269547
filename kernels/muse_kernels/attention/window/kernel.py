"""Sliding-window attention for a few tokens, in one launch.

The time is a chain of dependent steps, so each is kept short. A cluster takes one token and one KV
head. Every warp loads a few dozen keys and values straight into its MMA operands and attends to
them alone, with no barrier. The parts meet once, in the cluster's shared memory.

A single request's pages are loaded before its length arrives, on the guess that the new tokens fill the page table. If
they do not, the pages are loaded again, no later than they would have been without the guess.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.prefetch import is_small_table, prefetch_beside_qkv, prefetch_table
from muse_kernels.attention.problem import (
    GROUP,
    HEAD_DIM,
    NO_SCORE,
    AttentionRule,
    PagedCache,
    cached_tokens,
    rope_frequencies,
)
from muse_kernels.attention.window.parts import finish_head, load_gates, open_inboxes, send_part, window_shared_bytes
from muse_kernels.attention.window.plan import (
    MOST_DRAFTS,
    PIECE_KEYS,
    Task,
    WindowBuffers,
    WindowPlan,
    WindowTiling,
    cluster_task,
)
from muse_kernels.attention.window.tokens import load_drafts, load_queries, query_operands, store_drafts
from muse_kernels.hopper.clusters import cluster_arrive
from muse_kernels.hopper.compile_time import compile_time, indices
from muse_kernels.hopper.launch import grid_dependency_sync, launch_dependents_early, launch_kernel
from muse_kernels.hopper.memory import keep_shared, load_global, reserve_shared
from muse_kernels.hopper.mma import mma
from muse_kernels.hopper.numbers import e4m3_to_fp16, fast_exp2, pack_fp16, prmt
from muse_kernels.hopper.threads import (
    Registers,
    after_loads,
    lane_index,
    shuffle,
    shuffle_xor,
    sync_warp,
    warp_index,
    warp_reduce_sum,
    zero_registers,
)


@gluon.jit
def _warp_keys(length: gl.tensor, newer_keys: gl.tensor, task: Task, plan: WindowPlan) -> tuple[gl.tensor, gl.tensor]:
    """Returns the first position of this warp's keys, and the oldest position that the token sees."""
    end = length + task.draft + 1
    return end - newer_keys - PIECE_KEYS * plan.pieces, gl.maximum(end - plan.window, 0)


@gluon.jit
def _load_pages(length: gl.tensor, newer_keys: gl.tensor, table: gl.tensor, task: Task, plan: WindowPlan) -> Registers:
    """Loads the page of this lane's position in each of the warp's pieces.

    A page is -1 where nothing is cached. It is also -1 before the window, because those pages may have been freed, and
    a weight of zero does not cancel a NaN.
    """
    first, oldest = _warp_keys(length, newer_keys, task, plan)
    positions = [first + PIECE_KEYS * piece + lane_index() for piece in indices(plan.pieces)]
    entries = [table + at.to(gl.uint32) // plan.page for at in positions]
    is_seen = [(at >= oldest) & (at < length) for at in positions]
    return [load_global(entries[i], is_seen[i], (-1,))[0] for i in indices(plan.pieces)]


@gluon.jit
def _load_cached(pages: Registers, first: gl.tensor, task: Task, buffers: WindowBuffers, plan: WindowPlan) -> Registers:
    """For every eight keys, loads this lane's four words of a key, and two words each of two values."""
    positions = [(first + PIECE_KEYS * piece + lane_index()).to(gl.uint32) for piece in indices(plan.pieces)]
    rows = [pages[i] * plan.page + (positions[i] % plan.page).to(gl.int32) for i in indices(plan.pieces)]
    g, t = lane_index() >> 2, lane_index() & 3
    keys = buffers.cache.k + (task.kv_head * HEAD_DIM + 16 * t)
    values = buffers.cache.v + (task.kv_head * HEAD_DIM + 8 * g)
    groups: Registers = ()
    for group in gl.static_range(4 * plan.pieces):
        lane_rows = [shuffle(rows[group // 4], group % 4 * 8 + key) for key in (g, 2 * t, 2 * t + 1)]
        offsets = [row.to(gl.int64) * (plan.kv_heads * HEAD_DIM) for row in lane_rows]
        words = load_global(keys + offsets[0], lane_rows[0] >= 0, (0, 0, 0, 0))
        words += load_global(values + offsets[1], lane_rows[1] >= 0, (0, 0))
        groups += (words + load_global(values + offsets[2], lane_rows[2] >= 0, (0, 0)),)
    return groups


@gluon.jit
def _with_drafts(groups: Registers, drafts: Registers) -> Registers:
    """Puts the new tokens in their places in the last group, which were loaded as zeros."""
    LAST: gl.constexpr = len(groups) - 1
    return [groups[g] for g in indices(LAST)] + ([groups[LAST][i] | drafts[i] for i in indices(8)],)  # type: ignore[operator]


@gluon.jit
def _group_scores(queries: Registers, words: Registers) -> Registers:
    """Returns the scores of head g for keys 2t and 2t + 1. The MMA's other eight rows are not used."""
    key = e4m3_to_fp16([words[i] for i in indices(4)])
    scores = zero_registers(4)
    for i in gl.static_range(0, 8, 2):
        scores = mma(scores, (queries[i], 0, queries[i + 1], 0), key[i], key[i + 1], "f16")
    return scores[0], scores[1]


@gluon.jit
def _value_pairs(words: Registers) -> Registers:
    """Returns a word for each of this lane's eight channels, with the FP16 values of keys 2t and 2t + 1."""
    return e4m3_to_fp16([prmt(words[4 + i // 2], words[6 + i // 2], 0x7362 if i % 2 else 0x5140) for i in indices(4)])


@gluon.jit
def _attend_to_groups(
    groups: Registers, queries: Registers, unseen: gl.tensor, scale: gl.tensor
) -> tuple[Registers, gl.tensor, gl.tensor]:
    """Returns the weighted values, the largest score and the total weight. The first `unseen` keys do not count."""
    scores = [_group_scores(queries, words) for words in groups]
    unseen -= 2 * (lane_index() & 3)
    scores = [
        gl.where(i // 2 * 8 + i % 2 >= unseen, scores[i // 2][i % 2] * scale, -float("inf"))
        for i in indices(2 * len(groups))
    ]
    row_max = gl.to_tensor(NO_SCORE)
    for i in gl.static_range(len(scores)):
        row_max = gl.maximum(row_max, scores[i])
    row_max = gl.maximum(row_max, shuffle_xor(row_max, 1))
    row_max = gl.maximum(row_max, shuffle_xor(row_max, 2))
    weights = [fast_exp2(score - row_max) for score in scores]

    # The values are the A operand, so that the weights are already laid out as B.
    sums = [zero_registers(4) for _ in indices(4)]
    total = 0.0
    for i in gl.static_range(0, len(groups), 2):
        low = _value_pairs(groups[i])
        high = _value_pairs(groups[i + 1])
        b0 = pack_fp16(weights[2 * i], weights[2 * i + 1])
        b1 = pack_fp16(weights[2 * i + 2], weights[2 * i + 3])
        sums = [
            mma(sums[c], (low[2 * c], low[2 * c + 1], high[2 * c], high[2 * c + 1]), b0, b1, "f16") for c in indices(4)
        ]
        total += weights[2 * i] + weights[2 * i + 1] + (weights[2 * i + 2] + weights[2 * i + 3])
    return sums, row_max, warp_reduce_sum(total, 2)


@gluon.jit
def _join_cluster(plan: WindowPlan) -> None:
    open_inboxes(plan)
    cluster_arrive()


@gluon.jit(do_not_specialize=["most_pages"])
def _window_kernel(buffers: WindowBuffers, most_pages: gl.tensor, plan: WindowPlan) -> None:
    WARP_KEYS: gl.constexpr = PIECE_KEYS * plan.pieces
    gl.static_assert(plan.window <= plan.ctas * plan.warps * WARP_KEYS, "the cluster's warps cover the window")
    gl.static_assert(plan.q_len <= MOST_DRAFTS, "the new tokens lie in one group of eight keys")
    shared = reserve_shared(window_shared_bytes(plan.warps, plan.ctas))
    warp = warp_index()
    task = cluster_task(plan)
    if plan.is_cache_ready:
        launch_dependents_early()  # this kernel is so short that the next one's weights would come too late
        prefetch_beside_qkv(task.token, buffers.cache, buffers.frequencies)
    else:
        grid_dependency_sync()
    # What all lanes load alike may go to a uniform register, for which ptxas would wait before the other loads.
    length = load_global(buffers.cache.lengths + task.request, lane_index() == 0, (0,))[0]
    # Keys are dealt out from the newest back, so the cluster's first warp ends with the new tokens.
    newer_keys = (task.rank * plan.warps + warp) * WARP_KEYS
    table = buffers.cache.page_table + task.request.to(gl.int64) * most_pages
    if plan.guesses_length:
        guess = cached_tokens(most_pages * plan.page - plan.q_len)
        pages = _load_pages(guess, newer_keys, table, task, plan)
    sync_warp()
    if plan.prefetches_table:
        prefetch_table(buffers.cache.page_table, gl.num_programs(2) // plan.q_len * most_pages)
    head = warp * plan.ctas + task.rank
    # Either way, the loads that can start first come first, and arithmetic fills the wait for the rows.
    if not plan.is_cache_ready:
        raw_queries = load_queries(task, buffers, plan)
        gates = load_gates(head, task, buffers, plan)
        raw_drafts = load_drafts(task, newer_keys == 0, buffers, plan)
    _join_cluster(plan)
    length = cached_tokens(after_loads(length))
    position = length + task.draft
    first, oldest = _warp_keys(length, newer_keys, task, plan)
    if not plan.guesses_length or length != guess:
        pages = _load_pages(length, newer_keys, table, task, plan)
    groups = _load_cached(pages, first, task, buffers, plan)
    sync_warp()
    if plan.is_cache_ready:
        grid_dependency_sync()
        raw_queries = load_queries(task, buffers, plan)
        gates = load_gates(head, task, buffers, plan)
        raw_drafts = load_drafts(task, newer_keys == 0, buffers, plan)
    queries = query_operands(raw_queries, after_loads(position), plan)
    drafts = [gl.to_tensor(0) for _ in indices(8)]
    if newer_keys == 0:
        drafts = store_drafts(raw_drafts, length, task, buffers, plan)
    groups = _with_drafts(groups, drafts)

    sums, row_max, total = _attend_to_groups(
        groups, queries, oldest - first, buffers.score_scale * raw_drafts.key_scale
    )
    send_part(sums, row_max, total, warp, task, plan)
    if head < GROUP:
        finish_head(head, gates, raw_drafts.value_scale, task, buffers, plan)
    keep_shared(shared)


def window_attention(
    qkv: torch.Tensor, cache: PagedCache, rule: AttentionRule, tiling: WindowTiling, is_cache_ready: bool = False
) -> torch.Tensor:
    requests, q_len, _ = qkv.shape
    _, page, kv_heads, _ = cache.k.shape
    guesses_length = requests == 1 and not is_cache_ready
    out = qkv.new_empty(requests, q_len, kv_heads * GROUP.value * HEAD_DIM.value)
    frequencies = rope_frequencies(rule.rope_theta, HEAD_DIM.value, qkv.device)
    buffers = WindowBuffers(qkv=qkv, cache=cache, frequencies=frequencies, out=out, score_scale=rule.scale_in_bits)
    plan = WindowPlan(
        q_len=q_len,
        kv_heads=kv_heads,
        page=page,
        window=rule.window,
        has_rope=rule.rope_theta != 0,
        prefetches_table=is_small_table(cache.page_table) and not guesses_length,
        guesses_length=guesses_length,
        is_cache_ready=is_cache_ready,
        **tiling._asdict(),
    )
    grid = (1, kv_heads, requests * q_len)
    arguments = (buffers, cache.page_table.shape[1], compile_time(plan))
    # With a ready cache, a thread holds keys and queries at once. Left alone, the assembler would spill them.
    options = {"num_warps": tiling.warps, "maxnreg": (128, 168)[tiling.pieces - 1] if is_cache_ready else None}
    launch_kernel(_window_kernel, grid, *arguments, cluster=tiling.ctas, **options)
    return out
