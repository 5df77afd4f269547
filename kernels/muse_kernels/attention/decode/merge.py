"""Merges the warps' results within a CTA, and posts them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.decode.plan import CTA_BARRIER, STAGE_BYTES, WARP_STAGES, decode_combining_area
from muse_kernels.attention.parts import (
    ROW_PART_PITCH,
    Sums,
    as_words,
    merge_stored_parts,
    normalised,
    store_part,
    stored_part,
)
from muse_kernels.attention.posting import PartPlace, post_channels, post_lse
from muse_kernels.attention.problem import GROUP
from muse_kernels.attention.splits import KV_HEADS, Q_HEADS, SplitBuffers, SplitPlan
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import shared_base
from muse_kernels.hopper.threads import Registers, bar_sync, lane_index


@gluon.jit
def _store_warp_parts(states: Registers, warp: gl.tensor) -> None:
    """A warp's parts take the place of its stage."""
    first_row = stored_part(shared_base() + WARP_STAGES, warp, STAGE_BYTES) + (lane_index() & 3) * (2 * ROW_PART_PITCH)
    for kv_head in gl.static_range(KV_HEADS):
        for i in gl.static_range(2):
            acc = states[kv_head].acc
            row = first_row + (kv_head * GROUP + i) * ROW_PART_PITCH
            channels = [acc[c // 2][c % 2 * 2 + i] for c in indices(8)]
            store_part(row, Sums(states[kv_head].row_max[i], acc[4][i], channels), (lane_index() >> 2) * 4)


@gluon.jit
def merge_warps_and_post(
    states: Registers, slot: gl.tensor, warp: gl.tensor, buffers: SplitBuffers, plan: SplitPlan
) -> None:
    _store_warp_parts(states, warp)
    bar_sync(CTA_BARRIER, 32 * gl.num_warps())
    heads = [warp + i * gl.num_warps() for i in indices(Q_HEADS // gl.num_warps())]
    tables = [shared_base() + WARP_STAGES + head * ROW_PART_PITCH for head in heads]
    parts = [normalised(merge_stored_parts(table, gl.num_warps(), STAGE_BYTES)) for table in tables]
    for i in gl.static_range(len(heads)):
        place = PartPlace(heads[i], slot, decode_combining_area())
        post_channels(as_words(parts[i]), lane_index(), place, buffers, plan)
        post_lse(parts[i].best, lane_index() == 0, place, buffers, plan)
