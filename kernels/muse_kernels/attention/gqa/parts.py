"""The mailbox through which the parts of a request meet, where several shares have some of its keys.

A CTA has two slots: one for the request that an earlier share began, and one for that which a later share ends.
All the CTAs of a request but the first merge some of its quads, so no CTA merges for two requests.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.gqa.new_tokens import is_query
from muse_kernels.attention.gqa.plan import Block, GqaBuffers, GqaPlan, Request
from muse_kernels.attention.gqa.sums import Sums, merged, normalised, row_and_channel, store_output
from muse_kernels.attention.problem import NO_SCORE
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import collect_words, post_words, store_global
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    as_word,
    bfind,
    lane_index,
    no_unroll,
    shuffle_xor,
    thread_index,
    zero_registers,
)

LANE_PARTS = gl.constexpr(4)  # that a lane waits for at once


@gluon.jit
def _entry(later_shares: gl.tensor, begins: gl.tensor, quad: gl.tensor, plan: GqaPlan) -> gl.tensor:
    """In a slot of the CTA that has the same block, that many shares on."""
    cta = gl.program_id(0) + later_shares * (plan.kv_heads * plan.blocks)
    return (2 * cta + begins.to(gl.int32)) * (plan.rows * plan.head_dim // 4) + quad


@gluon.jit
def open_slots(buffers: GqaBuffers, plan: GqaPlan) -> None:
    """Writes zeros over their zeros. That puts them in L2, where a poll would otherwise fetch them from memory."""
    if plan.opens_slots:
        for quad in range(thread_index(), 2 * plan.rows * plan.head_dim // 4, 32 * plan.warps):
            entry = _entry(0, gl.to_tensor(False), quad, plan)
            store_global(buffers.parts + 4 * entry, (0, 0, 0, 0), True)
            store_global(buffers.part_lse + entry, (0,), True)


@gluon.jit
def post_part(sums: Sums, quad: gl.tensor, begins: gl.tensor, buffers: GqaBuffers, plan: GqaPlan) -> None:
    entry, part = _entry(0, begins, quad, plan), normalised(sums)
    post_words(buffers.parts + 4 * entry, [as_word(own) for own in part.channels], True)
    post_words(buffers.part_lse + entry, (as_word(part.best),), True)


@gluon.jit
def _with_parts(sums: Sums, entries: Registers, wanted: Registers, buffers: GqaBuffers) -> Sums:
    slots = [buffers.parts + 4 * entry for entry in entries] + [buffers.part_lse + entry for entry in entries]
    words = collect_words(slots, wanted + wanted, [4 if i < LANE_PARTS else 1 for i in indices(len(slots))])
    lse = [gl.where(wanted[i], as_float(words[LANE_PARTS + i][0]), NO_SCORE) for i in indices(LANE_PARTS)]
    parts = [Sums(lse[i], gl.to_tensor(1.0), [as_float(word) for word in words[i]]) for i in indices(LANE_PARTS)]
    return merged([parts[i] if i < LANE_PARTS else sums for i in indices(LANE_PARTS + 1)])


@gluon.jit
def _of_other_lane(sums: Sums, LANE_BIT: gl.constexpr) -> Sums:
    channels = [shuffle_xor(own, LANE_BIT) for own in sums.channels]
    return Sums(shuffle_xor(sums.best, LANE_BIT), shuffle_xor(sums.weight, LANE_BIT), channels)


@gluon.jit
def merge_parts(
    request: Request,
    own_part: gl.tensor,
    parts: gl.tensor,
    value_scale: gl.tensor,
    block: Block,
    warp: gl.tensor,
    buffers: GqaBuffers,
    plan: GqaPlan,
) -> None:
    """A quad has as many lanes as can wait for all its parts at once, up to a warp."""
    part_bits = gl.minimum(bfind((parts - 1) // LANE_PARTS) + 1, 5)  # the highest of a lane's index
    quad_bits, warp_tasks = 5 - part_bits, plan.rows * plan.head_dim // 128 << part_bits
    for task in range(own_part - 1 + warp * (parts - 1), warp_tasks, plan.warps * (parts - 1)):
        no_unroll()
        quad, lane_part = (task << quad_bits) + (lane_index() & (1 << quad_bits) - 1), lane_index() >> quad_bits
        exists = is_query(row_and_channel(quad, plan)[0], request, block, plan)
        sums = Sums(gl.to_tensor(NO_SCORE), gl.to_tensor(0.0), zero_registers(4))
        for first in range(0, parts, LANE_PARTS << part_bits):
            no_unroll()
            numbers = [first + (i << part_bits) + lane_part for i in indices(LANE_PARTS)]
            entries = [_entry(part - own_part, part == 0, quad, plan) for part in numbers]
            sums = _with_parts(sums, entries, [exists & (part < parts) for part in numbers], buffers)
        for bit in gl.static_range(5):
            if bit >= quad_bits:
                sums = merged((sums, _of_other_lane(sums, 1 << bit)))
        if exists & (lane_part == 0):
            store_output(sums, quad, request, value_scale, block, buffers, plan)
