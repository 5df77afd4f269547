"""A warp's own copies, from the page table to its team's stages.

A step's copies also bring the table's entries for the step that will follow it in the same stage. Loaded into
registers, they would make every step wait for memory.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.gqa.plan import WARP_KEYS, WIDE_BLOCK_BYTES, Block, GqaBuffers, GqaPlan, Segment
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.copies import cp_async_4, cp_async_16_zfill, cp_async_commit
from muse_kernels.hopper.memory import load_global, load_shared, shared_base
from muse_kernels.hopper.threads import Registers, lane_index, pinned, shuffle
from muse_kernels.hopper.wgmma import swizzle_128b


class Stage(NamedTuple):
    keys: gl.tensor  # the address of the team's step
    entries: gl.tensor  # and of this warp's entries


@gluon.jit
def team_of(warp: gl.tensor, plan: GqaPlan) -> gl.tensor:
    return warp >> 2 if plan.is_wide else warp


@gluon.jit
def first_own_key(warp: gl.tensor, plan: GqaPlan) -> gl.tensor:
    """Returns the first of the keys in its team's step that this warp copies."""
    return (warp & 3) * WARP_KEYS if plan.is_wide else gl.to_tensor(0)


@gluon.jit
def team_memory(team: gl.tensor, plan: GqaPlan) -> gl.tensor:
    return shared_base() + plan.rings + team * plan.team_bytes


@gluon.jit
def stage_of(index: gl.tensor, warp: gl.tensor, plan: GqaPlan) -> Stage:
    entries = shared_base() + plan.entries + (warp * plan.stages + index) * (4 * WARP_KEYS)
    return Stage(team_memory(team_of(warp, plan), plan) + index * plan.stage_bytes, entries)


@gluon.jit
def place_for_wgmma(row: gl.tensor, vector: gl.tensor) -> gl.tensor:
    """Returns the offset of 16 bytes of one of 64 queries, keys or values."""
    return (vector >> 3) * WIDE_BLOCK_BYTES + swizzle_128b(row, vector)


@gluon.jit
def place_in_stage(key: gl.tensor, vector: gl.tensor, plan: GqaPlan) -> gl.tensor:
    """Returns the offset of 16 bytes of a head. The swizzle puts one vector of eight keys in eight different banks."""
    LINE_KEYS: gl.constexpr = max(128 // plan.head_bytes, 1)
    if plan.is_wide and not plan.is_fp8:
        place = place_for_wgmma(key, vector)
    else:
        place = key * plan.head_bytes + (vector ^ (key & 7) // LINE_KEYS) * 16
    return place


@gluon.jit
def _own_position(first: gl.tensor, warp: gl.tensor, plan: GqaPlan) -> gl.tensor:
    """Returns the position of this lane's key in the step that starts at `first`."""
    return first + first_own_key(warp, plan) + (lane_index() & WARP_KEYS - 1)


@gluon.jit
def page_and_offset(position: gl.tensor, buffers: GqaBuffers, plan: GqaPlan) -> tuple[gl.tensor, gl.tensor]:
    size, unsigned = gl.to_tensor(plan.page if plan.page else buffers.page).to(gl.uint32), position.to(gl.uint32)
    return (unsigned // size).to(gl.int32), (unsigned % size).to(gl.int32)


@gluon.jit
def cache_row(page: gl.tensor, offset: gl.tensor, IS_VALUE: gl.constexpr, buffers: GqaBuffers) -> gl.tensor:
    return page * buffers.cache_rows[IS_VALUE].page + offset * buffers.cache_rows[IS_VALUE].token


@gluon.jit
def cached_head(row: gl.tensor, IS_VALUE: gl.constexpr, block: Block, buffers: GqaBuffers) -> gl.tensor:
    cache = buffers.cache.v if IS_VALUE else buffers.cache.k
    head = cache + block.kv_head.to(gl.int64) * buffers.cache_rows[IS_VALUE].head
    return head + row.to(gl.int64) * buffers.cache_rows[IS_VALUE].pitch


@gluon.jit
def _entry_address(position: gl.tensor, segment: Segment, buffers: GqaBuffers, plan: GqaPlan) -> gl.tensor:
    """Returns the address that holds a cached key's page, or a new key's slot."""
    request = segment.request
    table = buffers.cache.page_table + request.number.to(gl.int64) * buffers.table_pitch
    entry = table + page_and_offset(position, buffers, plan)[0]
    if plan.has_new_keys:
        slot = buffers.cache.new_rows + 2 * (request.first_token + position - request.length)
        entry = gl.where(position < request.length, entry, slot)
    return entry


@gluon.jit
def load_entry(first: gl.tensor, warp: gl.tensor, segment: Segment, buffers: GqaBuffers, plan: GqaPlan) -> gl.tensor:
    """Loads the page or the slot of this lane's key in the step that starts at `first`."""
    position = _own_position(first, warp, plan)
    return load_global(_entry_address(position, segment, buffers, plan), position < segment.end, (-1,))[0]


@gluon.jit
def next_entry(stage: Stage) -> gl.tensor:
    return load_shared(stage.entries + 4 * (lane_index() & WARP_KEYS - 1), 1)[0]


@gluon.jit
def _own_rows(entry: gl.tensor, position: gl.tensor, segment: Segment, buffers: GqaBuffers, plan: GqaPlan) -> Registers:
    """Returns the cache rows of this lane's key and value, or -1 if the key is not the segment's or has no slot."""
    page, offset = entry, page_and_offset(position, buffers, plan)[1]
    if plan.has_new_keys:
        new_page, new_offset = page_and_offset(entry, buffers, plan)
        is_cached = position < segment.request.length
        page, offset = gl.where(is_cached, page, new_page), gl.where(is_cached, offset, new_offset)
    exists = (position < segment.end) & (entry >= 0)
    return [gl.where(exists, cache_row(page, offset, is_value, buffers), -1) for is_value in indices(2)]


@gluon.jit
def _lane_keys(plan: GqaPlan) -> tuple[Registers, gl.tensor]:
    """Returns which of the warp's keys this lane copies, and which 16-byte vector of each."""
    VECTORS: gl.constexpr = plan.head_bytes // 16
    lane = pinned(lane_index()) if plan.is_wide else lane_index()  # wide sums leave no registers for the places
    keys = [32 // VECTORS * i + (lane.to(gl.uint32) // VECTORS).to(gl.int32) for i in indices(VECTORS // 2)]
    return keys, lane & VECTORS - 1


@gluon.jit
def _own_place(
    stage: Stage, key: gl.tensor, vector: gl.tensor, IS_VALUE: gl.constexpr, warp: gl.tensor, plan: GqaPlan
) -> gl.tensor:
    """Returns the address in shared memory of a vector of one of the warp's keys, or of its value."""
    place = place_in_stage(first_own_key(warp, plan) + key, vector, plan)
    return stage.keys + IS_VALUE * (plan.stage_bytes // 2) + place


@gluon.jit
def _copy_any_rows(
    stage: Stage, own_rows: Registers, warp: gl.tensor, block: Block, buffers: GqaBuffers, plan: GqaPlan
) -> None:
    """Each key may lie in another page, so its row comes from the lane that looked it up."""
    keys, vector = _lane_keys(plan)
    rows = [shuffle(own_rows[0], key) for key in keys]
    for is_value in gl.static_range(2):
        if is_value and not plan.has_like_rows:
            rows = [shuffle(own_rows[1], key) for key in keys]
        for i in gl.static_range(len(rows)):
            source = cached_head(rows[i], is_value, block, buffers) + vector * (16 * plan.head_dim // plan.head_bytes)
            cp_async_16_zfill(_own_place(stage, keys[i], vector, is_value, warp, plan), source, rows[i] >= 0)


@gluon.jit
def _copy_from_page(
    stage: Stage, page: gl.tensor, offset: gl.tensor, warp: gl.tensor, block: Block, buffers: GqaBuffers, plan: GqaPlan
) -> None:
    """The warp's keys follow one another from `offset` on, so their addresses take a third of the instructions."""
    keys, vector = _lane_keys(plan)
    for is_value in gl.static_range(2):
        source = cached_head(cache_row(page, offset + keys[0], is_value, buffers), is_value, block, buffers)
        source += vector * (16 * plan.head_dim // plan.head_bytes)
        stride = gl.to_tensor(buffers.cache_rows[is_value].token).to(gl.int64) * buffers.cache_rows[is_value].pitch
        for i in gl.static_range(len(keys)):
            cp_async_16_zfill(_own_place(stage, keys[i], vector, is_value, warp, plan), source, page >= 0)
            source += WARP_KEYS // len(keys) * stride


@gluon.jit
def request_step(
    stage: Stage,
    entry: gl.tensor,
    first: gl.tensor,
    warp: gl.tensor,
    segment: Segment,
    block: Block,
    buffers: GqaBuffers,
    plan: GqaPlan,
    HAS_ONE_PAGE_PATH: gl.constexpr = False,
) -> None:
    """Requests this warp's keys and values of its team's step. Those that do not exist arrive as zeros.

    `HAS_ONE_PAGE_PATH` compiles a second, cheaper path, which is taken when all of the warp's keys lie in one page.
    """
    if first < segment.end:
        own_first = first + first_own_key(warp, plan)
        offset = page_and_offset(own_first, buffers, plan)[1]
        if HAS_ONE_PAGE_PATH and (offset + WARP_KEYS <= plan.page) & (own_first + WARP_KEYS <= segment.request.length):
            _copy_from_page(stage, entry, offset, warp, block, buffers, plan)
        else:
            own_rows = _own_rows(entry, _own_position(first, warp, plan), segment, buffers, plan)
            _copy_any_rows(stage, own_rows, warp, block, buffers, plan)
        later = _own_position(first + plan.stages * plan.warps * WARP_KEYS, warp, plan)
        is_wanted = (later < segment.end) & (lane_index() < WARP_KEYS)
        cp_async_4(stage.entries + 4 * lane_index(), _entry_address(later, segment, buffers, plan), is_wanted)
    cp_async_commit()
