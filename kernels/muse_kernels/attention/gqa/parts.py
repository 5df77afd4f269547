"""The mailbox through which the parts of a request meet, where several shares have some of its keys.

A CTA has two slots: one for the request that an earlier share began, and one for that which a later share ends.
All the CTAs of a request but the first merge some of its pieces, so no CTA merges for two requests.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.gqa.new_tokens import is_query
from muse_kernels.attention.gqa.plan import Block, GqaBuffers, GqaPlan, Request
from muse_kernels.attention.gqa.sums import (
    as_channels,
    output_scale,
    row_and_channels,
    row_lane_bits,
    store_output,
)
from muse_kernels.attention.parts import Sums, merged, normalised
from muse_kernels.attention.problem import NO_SCORE
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.mailbox import collect_words, post_words
from muse_kernels.hopper.memory import store_global
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    as_word,
    bfind,
    lane_index,
    no_unroll,
    shuffle,
    thread_index,
    zero_registers,
)

LANE_PARTS = gl.constexpr(4)  # that a lane waits for at once


@gluon.jit
def _mailboxes(
    later_shares: gl.tensor, begins: gl.tensor, piece: gl.tensor, buffers: GqaBuffers, plan: GqaPlan
) -> Registers:
    """Returns the addresses of a piece's vectors and log-sum-exp, in a slot of this block's CTA that many shares on."""
    slot = 2 * (gl.program_id(0) + later_shares * (plan.kv_heads * plan.blocks)) + begins.to(gl.int32)
    first = buffers.parts + 4 * (slot * plan.vectors * plan.pieces + piece)
    lse = buffers.part_lse + (slot * plan.pieces + piece)
    return [first + 4 * v * plan.pieces if v < plan.vectors else lse for v in indices(plan.vectors + 1)]


@gluon.jit
def open_slots(buffers: GqaBuffers, plan: GqaPlan) -> None:
    """Writes zeros over their zeros. That puts them in L2, where a poll would otherwise fetch them from memory."""
    if plan.opens_slots:
        for piece in range(thread_index(), 2 * plan.pieces, 32 * plan.warps):
            mailboxes = _mailboxes(0, piece >= plan.pieces, piece % plan.pieces, buffers, plan)
            for v in gl.static_range(plan.vectors):
                store_global(mailboxes[v], (0, 0, 0, 0), True)
            store_global(mailboxes[plan.vectors], (0,), True)


@gluon.jit
def post_part(sums: Sums, piece: gl.tensor, begins: gl.tensor, buffers: GqaBuffers, plan: GqaPlan) -> None:
    mailboxes, part = _mailboxes(0, begins, piece, buffers, plan), normalised(sums)
    for v in gl.static_range(plan.vectors):
        post_words(mailboxes[v], [as_word(part.channels[4 * v + i]) for i in indices(4)], True)
    post_words(mailboxes[plan.vectors], (as_word(part.best),), True)


@gluon.jit
def _with_parts(sums: Sums, mailboxes: Registers, wanted: Registers, plan: GqaPlan) -> Sums:
    EACH: gl.constexpr = plan.vectors + 1  # mailboxes of a part
    slots = [mailboxes[i // EACH][i % EACH] for i in indices(LANE_PARTS * EACH)]
    guards = [wanted[i // EACH] for i in indices(len(slots))]
    words = collect_words(slots, guards, [4 if i % EACH < plan.vectors else 1 for i in indices(len(slots))])
    lse = [gl.where(wanted[i], as_float(words[i * EACH + plan.vectors][0]), NO_SCORE) for i in indices(LANE_PARTS)]
    channels = [as_channels([words[i * EACH + v] for v in indices(plan.vectors)]) for i in indices(LANE_PARTS)]
    parts = [Sums(lse[i], gl.to_tensor(1.0), channels[i]) for i in indices(LANE_PARTS)]
    return merged([parts[i] if i < LANE_PARTS else sums for i in indices(LANE_PARTS + 1)])


@gluon.jit
def _of_lane(sums: Sums, lane: gl.tensor) -> Sums:
    best, weight = [as_float(shuffle(as_word(value), lane)) for value in (sums.best, sums.weight)]
    return Sums(best, weight, [as_float(shuffle(as_word(value), lane)) for value in sums.channels])


@gluon.jit
def finish_shared_request(
    request: Request,
    own_part: gl.tensor,
    parts: gl.tensor,
    value_scale: gl.tensor,
    block: Block,
    warp: gl.tensor,
    buffers: GqaBuffers,
    plan: GqaPlan,
) -> None:
    """Merges a request's parts, and stores this CTA's share of its output.

    A piece has as many lanes as can wait for all its parts at once, up to a warp. A norm of the result needs all of a
    query's pieces in one warp, which leaves each of them fewer.
    """
    MOST_BITS: gl.constexpr = 5 - (row_lane_bits(plan.head_dim, plan.vectors) if plan.rule.norms_all_heads else 0)
    part_bits = gl.minimum(bfind((parts - 1) // LANE_PARTS) + 1, MOST_BITS)  # the highest of a lane's index
    piece_bits, warp_tasks = 5 - part_bits, plan.pieces // 32 << part_bits
    for task in range(own_part - 1 + warp * (parts - 1), warp_tasks, plan.warps * (parts - 1)):
        no_unroll()
        piece, lane_part = (task << piece_bits) + (lane_index() & (1 << piece_bits) - 1), lane_index() >> piece_bits
        exists = is_query(row_and_channels(piece, plan)[0], request, block, plan)
        sums = Sums(gl.to_tensor(NO_SCORE), gl.to_tensor(0.0), zero_registers(4 * plan.vectors))
        for first in range(0, parts, LANE_PARTS << part_bits):
            no_unroll()
            numbers = [first + (i << part_bits) + lane_part for i in indices(LANE_PARTS)]
            mailboxes = [_mailboxes(part - own_part, part == 0, piece, buffers, plan) for part in numbers]
            sums = _with_parts(sums, mailboxes, [exists & (part < parts) for part in numbers], plan)
        for bit in range(piece_bits, 5):
            no_unroll()
            sums = merged((sums, _of_lane(sums, lane_index() ^ 1 << bit)))
        scale = output_scale(sums, value_scale, plan)
        if exists & (lane_part == 0):
            store_output(sums, piece, request, scale, block, buffers, plan)
