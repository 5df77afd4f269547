"""A warp's own copies, from the page table to its stages.

A step's copies also bring the table's entries for the step that will follow it in the same stage. Loaded into
registers, they would make every step wait for memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.gqa.plan import STEP_KEYS, Block, GqaBuffers, GqaPlan, Segment
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.copies import cp_async_4, cp_async_16_zfill, cp_async_commit
from muse_kernels.hopper.memory import load_global, load_shared
from muse_kernels.hopper.threads import lane_index, shuffle


@gluon.jit
def place_in_stage(key: gl.tensor, vector: gl.tensor, plan: GqaPlan) -> gl.tensor:
    """Of 16 bytes of a head. They are swizzled, so that eight keys have the same vector in eight different banks."""
    LINE_KEYS: gl.constexpr = max(128 // plan.head_bytes, 1)
    return key * plan.head_bytes + (vector ^ (key & 7) // LINE_KEYS) * 16


@gluon.jit
def _own_position(first: gl.tensor) -> gl.tensor:
    return first + (lane_index() & STEP_KEYS - 1)


@gluon.jit
def _entry_address(position: gl.tensor, segment: Segment, buffers: GqaBuffers, plan: GqaPlan) -> gl.tensor:
    """Of a cached key's page, or of a new one's row."""
    table = buffers.cache.page_table + segment.request.to(gl.int64) * buffers.most_pages
    entry = table + position.to(gl.uint32) // plan.page
    if plan.has_new_keys:
        new_row = buffers.cache.new_rows + 2 * (segment.request * plan.q_len + position - segment.length)
        entry = gl.where(position < segment.length, entry, new_row)
    return entry


@gluon.jit
def load_entry(first: gl.tensor, segment: Segment, buffers: GqaBuffers, plan: GqaPlan) -> gl.tensor:
    """Of this lane's key in that step."""
    position = _own_position(first)
    return load_global(_entry_address(position, segment, buffers, plan), position < segment.end, (-1,))[0]


@gluon.jit
def _entry_in_stage(stage: gl.tensor, plan: GqaPlan) -> gl.tensor:
    return stage + 2 * STEP_KEYS * plan.head_bytes + 4 * _own_position(0)


@gluon.jit
def next_entry(stage: gl.tensor, plan: GqaPlan) -> gl.tensor:
    return load_shared(_entry_in_stage(stage, plan), 1)[0]


@gluon.jit
def _cache_row(entry: gl.tensor, first: gl.tensor, segment: Segment, plan: GqaPlan) -> gl.tensor:
    """Negative for a key that is not the segment's."""
    position = _own_position(first)
    row = entry * plan.page + (position.to(gl.uint32) % plan.page).to(gl.int32)
    if plan.has_new_keys:
        row = gl.where(position < segment.length, row, entry)
    return gl.where(position < segment.end, row, -1)


@gluon.jit
def request_step(
    stage: gl.tensor,
    entry: gl.tensor,
    first: gl.tensor,
    segment: Segment,
    block: Block,
    buffers: GqaBuffers,
    plan: GqaPlan,
) -> None:
    """Keys that do not exist arrive as zeros."""
    VECTORS: gl.constexpr = plan.head_bytes // 16
    if first < segment.end:
        own, vector = _cache_row(entry, first, segment, plan), lane_index() & VECTORS - 1
        keys = [32 // VECTORS * i + (lane_index().to(gl.uint32) // VECTORS).to(gl.int32) for i in indices(VECTORS // 2)]
        rows = [shuffle(own, key) for key in keys]
        for is_value in gl.static_range(2):
            cache = buffers.cache.v if is_value else buffers.cache.k
            cache += block.kv_head * plan.head_dim + vector * (plan.head_dim // VECTORS)
            for i in gl.static_range(len(rows)):
                target = stage + is_value * STEP_KEYS * plan.head_bytes + place_in_stage(keys[i], vector, plan)
                cp_async_16_zfill(target, cache + rows[i].to(gl.int64) * (plan.kv_heads * plan.head_dim), rows[i] >= 0)
        later = _own_position(first + plan.stages * plan.warps * STEP_KEYS)
        is_wanted = (later < segment.end) & (lane_index() < STEP_KEYS)
        cp_async_4(_entry_in_stage(stage, plan), _entry_address(later, segment, buffers, plan), is_wanted)
    cp_async_commit()
