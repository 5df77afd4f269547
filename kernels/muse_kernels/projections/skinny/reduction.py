"""From the warpgroups' partial sums to the output.

Each CTA of a cluster owns a range of the tokens. Every warpgroup sends it their sums, into an
inbox of `[parts of K, token pairs, N tiles, 32 row pairs]`, and it adds the parts in a fixed order.
The inbox also turns the sums round, so that a warp stores whole lines.

An SM sends only about 30 bytes a nanosecond. So where there are many tokens, a CTA's two K slices first fold their sums
into one part.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import arrive_expect_tx, mbarrier_init, mbarrier_wait
from muse_kernels.hopper.clusters import cluster_arrive, cluster_wait, st_async
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.mailbox import post_words
from muse_kernels.hopper.memory import load_shared, shared_base, store_global, store_shared
from muse_kernels.hopper.numbers import pack_bf16
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    as_word,
    bar_sync,
    lane_index,
    no_unroll,
    selected,
    thread_index,
)
from muse_kernels.projections.outputs import load_bias, load_factors, nearest_word
from muse_kernels.projections.skinny.plan import (
    MAINLOOP_BARRIER,
    PAIR_BYTES,
    PARTIALS_BARRIER,
    SkinnyBuffers,
    SkinnyPlan,
    cta_share,
    router_parts,
    router_share,
)


@gluon.jit
def _owned_pairs(plan: SkinnyPlan) -> gl.tensor:
    return gl.maximum(gl.minimum(plan.tokens // 2 - cta_share(plan).rank * plan.owned_pairs, plan.owned_pairs), 0)


@gluon.jit
def _inbox_address(part: gl.tensor, pair: gl.tensor, n_tile: gl.tensor, rows: gl.tensor, plan: SkinnyPlan) -> gl.tensor:
    """The row pairs are swizzled, because a warp writes four token pairs at once."""
    line = (part * plan.owned_pairs + pair) * plan.n_tiles + n_tile
    place = rows ^ (pair & 3) * (2 * plan.parts)
    return shared_base() + plan.inbox + (32 * line + place) * (16 // plan.parts)


@gluon.jit
def open_inbox(plan: SkinnyPlan) -> None:
    barrier = shared_base() + plan.inbox_barrier
    lines = (plan.splits - 1) * plan.cta_parts * plan.n_tiles
    mbarrier_init(barrier, 1, True)
    arrive_expect_tx(barrier, lines * _owned_pairs(plan) * (PAIR_BYTES // plan.parts), True)


@gluon.jit
def _group_partials(sums: Registers, GROUP: gl.constexpr, PARTS: gl.constexpr) -> Registers:
    """Returns this lane's two rows for two tokens, or the rows' sum if they are the halves of FP32 weights."""
    group_sums = [sums[4 * GROUP + i] for i in indices(4)]
    return group_sums if PARTS == 1 else [group_sums[i] + group_sums[2 + i] for i in indices(2)]


@gluon.jit
def _folded(groups: Registers, k_slice: gl.tensor, plan: SkinnyPlan) -> Registers:
    """Adds up the two K slices' sums. The first slice gets the even groups of tokens, and the second the odd."""
    WORDS: gl.constexpr = len(groups[0])
    SLICE_THREADS: gl.constexpr = 128 * plan.n_tiles
    PITCH: gl.constexpr = 2 * SLICE_THREADS * 4 * WORDS
    partner = thread_index() + gl.where(k_slice == 0, SLICE_THREADS, -SLICE_THREADS)
    outgoing, incoming = [shared_base() + plan.fold + 4 * WORDS * thread for thread in (thread_index(), partner)]
    kept = [selected(k_slice == 0, groups[2 * i], groups[2 * i + 1]) for i in indices(len(groups) // 2)]
    for i in gl.static_range(len(kept)):
        given = selected(k_slice == 0, groups[2 * i + 1], groups[2 * i])
        store_shared(outgoing + i * PITCH, [as_word(value) for value in given], True)
    bar_sync(MAINLOOP_BARRIER, 2 * SLICE_THREADS)
    received = [load_shared(incoming + i * PITCH, WORDS) for i in indices(len(kept))]
    return [[kept[i][j] + as_float(received[i][j]) for j in indices(WORDS)] for i in indices(len(kept))]


@gluon.jit
def _send_group(sums: Registers, group: gl.tensor, part: gl.tensor, warp: gl.tensor, plan: SkinnyPlan) -> None:
    """Sends the sums of a group of eight tokens to the CTAs that own them."""
    if plan.owned_pairs % 4 == 0:
        owner = 4 * group // plan.owned_pairs
        pair = 4 * group % plan.owned_pairs + (lane_index() & 3)
    else:
        pair = 4 * group + (lane_index() & 3)
        owner, pair = pair // plan.owned_pairs, pair % plan.owned_pairs
    rank, rows = cta_share(plan).rank, (warp & 3) * 8 + (lane_index() >> 2)
    address = _inbox_address(rank * plan.cta_parts + part, pair, (warp >> 2) % plan.n_tiles, rows, plan)
    words = [as_word(value) for value in sums]
    if plan.splits > 1:
        st_async(owner, address, words, shared_base() + plan.inbox_barrier, owner != rank)
    store_shared(address, words, owner == rank)


@gluon.jit
def send_partials(sums: Registers, warp: gl.tensor, plan: SkinnyPlan) -> None:
    FOLDS: gl.constexpr = plan.cta_parts < plan.k_slices
    k_slice = (warp >> 2) // plan.n_tiles
    groups = [_group_partials(sums, group, plan.parts) for group in indices(plan.tokens // 8)]
    if plan.splits > 1 and plan.inbox == 0:  # it takes the ring's place, so it opens only now
        cluster_arrive()
    if FOLDS or (plan.splits == 1 and plan.inbox == 0):
        bar_sync(MAINLOOP_BARRIER, 128 * plan.n_tiles * plan.k_slices)
    if FOLDS:
        groups = _folded(groups, k_slice, plan)
    if plan.splits > 1:
        cluster_wait()
    for i in gl.static_range(len(groups)):
        if FOLDS:
            _send_group(groups[i], 2 * i + (k_slice & 1), 0, warp, plan)
        else:
            _send_group(groups[i], i, k_slice, warp, plan)


@gluon.jit
def post_router_partials(
    sums: Registers, warp: gl.tensor, tokens: gl.tensor, buffers: SkinnyBuffers, plan: SkinnyPlan
) -> None:
    share = router_share(plan)
    PARTS = router_parts(plan.k, plan.router_steps)
    part = share.rank * plan.k_slices + (warp >> 2) // plan.n_tiles
    n_tile = share.first_n_tile + (warp >> 2) % plan.n_tiles
    column = n_tile * 32 + (warp & 3) * 8 + (lane_index() >> 2)
    for i in gl.static_range(plan.tokens // 4):
        token = share.first_token + i // 2 * 8 + (lane_index() & 3) * 2 + i % 2
        word = as_word(_group_partials(sums, i // 2, 2)[i % 2])
        slot = buffers.router_partials + ((token * PARTS + part) * plan.router_n_tiles * 32 + column)
        post_words(slot, (word,), token < tokens)


@gluon.jit
def open_mailbox(tokens: gl.tensor, buffers: SkinnyBuffers, plan: SkinnyPlan) -> None:
    """One warp writes zeros over the CTA's zeros. That puts them in L2, where a poll would otherwise go to memory.

    The previous kernel, which may share the mailbox, must have finished.
    """
    gl.static_assert(plan.n_tiles == 1)
    share = cta_share(plan)
    first = share.first_token + 2 * share.rank * plan.owned_pairs
    for token in range(first, gl.minimum(first + 2 * _owned_pairs(plan), tokens)):
        no_unroll()
        store_global(buffers.out + (token * (plan.n // 2) + share.first_n_tile * 32 + lane_index()), (0,), True)


@gluon.jit
def _summed_parts(pair: gl.tensor, n_tile: gl.tensor, plan: SkinnyPlan) -> Registers:
    parts = indices(plan.splits * plan.cta_parts)
    words = [load_shared(_inbox_address(part, pair, n_tile, lane_index(), plan), 4 // plan.parts) for part in parts]
    sums = [as_float(word) for word in words[0]]
    for part in gl.static_range(1, len(words)):
        sums = [sums[i] + as_float(words[part][i]) for i in indices(len(sums))]
    return sums


@gluon.jit
def store_outputs(
    warp: gl.tensor, tokens: gl.tensor, buffers: SkinnyBuffers, plan: SkinnyPlan, POSTS: gl.constexpr
) -> None:
    """Adds the parts and stores the result.

    A warp keeps to one N tile. A lane has a word of each token, which is two BF16 columns or one in FP32.
    """
    STRIDE: gl.constexpr = gl.num_warps() // plan.n_tiles
    share, n_tile = cta_share(plan), warp % plan.n_tiles
    column = (share.first_n_tile + n_tile) * 32 + lane_index()
    column, has_column = nearest_word(column, plan.n * plan.parts // 2, plan.has_ragged_n)
    if gl.num_warps() % plan.n_tiles:
        has_column &= warp < STRIDE * plan.n_tiles
    factors = load_factors(buffers.weights, column)
    bar_sync(PARTIALS_BARRIER, 32 * gl.num_warps())
    if buffers.bias is not None:
        bias = load_bias(buffers.bias, column, plan.parts)
    if plan.splits > 1:
        mbarrier_wait(shared_base() + plan.inbox_barrier, 0)
    # A warp takes a few pairs at once, so that their loads overlap.
    AT_ONCE: gl.constexpr = min(4, (plan.owned_pairs + STRIDE - 1) // STRIDE)
    for first in range(warp // plan.n_tiles, _owned_pairs(plan), AT_ONCE * STRIDE):
        no_unroll()
        pairs = [first + i * STRIDE for i in indices(AT_ONCE)]
        totals = [_summed_parts(gl.minimum(pair, plan.owned_pairs - 1), n_tile, plan) for pair in pairs]
        for p in gl.static_range(AT_ONCE):
            sums = [totals[p][i] * factors[i // 2] for i in indices(len(totals[p]))]
            if buffers.bias is not None:
                sums = [sums[i] + bias[i // 2] for i in indices(len(sums))]
            for i in gl.static_range(2):
                token = share.first_token + 2 * (share.rank * plan.owned_pairs + pairs[p]) + i
                word = pack_bf16(sums[i], sums[2 + i]) if plan.parts == 1 else as_word(sums[i])
                target = buffers.out + (token.to(gl.int64) * (plan.n * plan.parts // 2) + column)
                exists = (token < tokens) & (pairs[p] < _owned_pairs(plan)) & has_column
                if POSTS:
                    post_words(target, (word,), exists)
                else:
                    store_global(target, (word,), exists)
