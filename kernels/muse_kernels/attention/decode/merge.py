"""Merges the warps' results within a CTA, and posts them to the mailbox."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.decode.plan import CTA_BARRIER, STAGE_BYTES, WARP_STAGES
from muse_kernels.attention.parts import LEAST_TOTAL, LSE_AT, merge_stored_parts, stored_part
from muse_kernels.attention.problem import GROUP, PART_WORDS
from muse_kernels.attention.splits import KV_HEADS, Q_HEADS, SplitBuffers
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.mailbox import post_words
from muse_kernels.hopper.memory import shared_base, store_shared
from muse_kernels.hopper.numbers import fast_log2, fast_reciprocal, pack_fp16
from muse_kernels.hopper.threads import Registers, as_word, bar_sync, lane_index

HEAD_PITCH = gl.constexpr(LSE_AT + 16)  # bytes between a warp's parts, which take the place of its stage


@gluon.jit
def _store_warp_parts(states: Registers, warp: gl.tensor) -> None:
    first_row = stored_part(shared_base() + WARP_STAGES, warp, STAGE_BYTES) + (lane_index() & 3) * (2 * HEAD_PITCH)
    for kv_head in gl.static_range(KV_HEADS):
        for i in gl.static_range(2):
            acc = states[kv_head].acc
            row = first_row + (kv_head * GROUP + i) * HEAD_PITCH
            total = gl.maximum(acc[4][i], LEAST_TOTAL)
            inverse = fast_reciprocal(total)
            lse = states[kv_head].row_max[i] + fast_log2(total)
            words = [pack_fp16(acc[j][i] * inverse, acc[j][2 + i] * inverse) for j in indices(4)]
            store_shared(row + (lane_index() >> 2) * 16, words, True)
            store_shared(row + LSE_AT, (as_word(lse),), lane_index() < 4)


@gluon.jit
def merge_warps_and_post(states: Registers, slot: gl.tensor, warp: gl.tensor, buffers: SplitBuffers) -> None:
    _store_warp_parts(states, warp)
    bar_sync(CTA_BARRIER, 32 * gl.num_warps())
    heads = [warp + i * gl.num_warps() for i in indices(Q_HEADS // gl.num_warps())]
    tables = [shared_base() + WARP_STAGES + head * HEAD_PITCH for head in heads]
    parts = [merge_stored_parts(table, gl.num_warps(), STAGE_BYTES) for table in tables]
    for i in gl.static_range(len(heads)):
        entry = slot * Q_HEADS + heads[i]
        post_words(buffers.parts + (entry * PART_WORDS + lane_index()), (pack_fp16(parts[i].low, parts[i].high),), True)
        post_words(buffers.lse + entry, (as_word(parts[i].lse),), lane_index() == 0)
