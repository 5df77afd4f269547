"""A team's tiles of keys and values, from the page table to shared memory.

Eight threads share a cache row, which has both KV heads, and each thread has two rows of a tile.
It widens the values that it fetched itself, so one barrier for each tile is enough. Page-table
entries travel with an earlier tile, and are there when they are needed.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.paged.plan import (
    NEW_ROWS,
    PAGE_ENTRIES,
    STAGES,
    TEAM_BYTES,
    TEAM_THREADS,
    TILE_BYTES,
    TILE_KEYS,
    WIDE_VALUES,
    PagedBuffers,
    PagedPlan,
    Run,
)
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.copies import commit_copies, copy_granule_or_zeros, copy_word
from muse_kernels.hopper.memory import load_global, load_shared, shared_base, store_shared
from muse_kernels.hopper.numbers import e4m3_to_fp16
from muse_kernels.hopper.threads import Registers, from_lane, pinned, thread_index
from muse_kernels.hopper.wgmma import swizzled

HALF_TILE = gl.constexpr(32)  # rows between a thread's two
STEP_KEYS = gl.constexpr(2 * TILE_KEYS)  # from one of a team's tiles to its next


class Team(NamedTuple):
    """A thread's view of its team's tiles. Positions and addresses are those of the first step."""

    steps: gl.tensor
    first_position: gl.tensor
    base: gl.tensor
    own_position: gl.tensor  # of this thread's first row
    own_granule: gl.tensor  # in the K tile
    own_wide_granule: gl.tensor
    cached_end: gl.tensor
    table: gl.tensor


@gluon.jit
def join_team(run: Run, warp: gl.tensor, table: gl.tensor) -> Team:
    team, row, kv_head = warp >> 3, (thread_index() & TEAM_THREADS - 1) >> 3, thread_index() >> 2 & 1
    base, first = shared_base() + team * TEAM_BYTES, from_lane(run.first_position + team * TILE_KEYS, 0)
    # For the second KV head each pair of FP16 granules is swapped, which keeps the heads on different banks.
    wide = base + WIDE_VALUES + kv_head * TILE_BYTES + swizzled(row, (thread_index() & 3) * 2 + kv_head)
    steps, end = (run.tiles + 1 - team) >> 1, gl.minimum(run.length, run.first_position + run.tiles * TILE_KEYS)
    granule = pinned(base + swizzled(row, thread_index()))
    return Team(from_lane(steps, 0), first, base, first + row, granule, pinned(wide), from_lane(end, 0), table)


@gluon.jit
def stage_offset(step: gl.tensor) -> gl.tensor:
    """Of the keys. The values follow them."""
    return (step & STAGES - 1) * (2 * TILE_BYTES)


@gluon.jit
def wide_offset(step: gl.tensor) -> gl.tensor:
    return (step & 1) * (2 * TILE_BYTES)


@gluon.jit
def _page_entry(team: Team, step: gl.tensor) -> gl.tensor:
    """This thread's two entries are adjacent."""
    return team.base + PAGE_ENTRIES + (step & 2 * STAGES - 1) * (4 * TILE_KEYS) + (thread_index() & TEAM_THREADS - 8)


@gluon.jit
def _request_tile(pages: Registers, team: Team, step: gl.tensor, buffers: PagedBuffers, plan: PagedPlan) -> None:
    position, target = team.own_position + step * STEP_KEYS, team.own_granule + stage_offset(step)
    if step < team.steps:
        for i in gl.static_range(2):
            row = pages[i].to(gl.uint32) * plan.page + (position + i * HALF_TILE).to(gl.uint32) % plan.page
            at, is_cached = row.to(gl.int64) * 128, position + i * HALF_TILE < team.cached_end
            for cache in gl.static_range(2):
                source = (buffers.cache.v if cache else buffers.cache.k) + (thread_index() & 7) * 16 + at
                copy_granule_or_zeros(target + i * HALF_TILE * 128 + cache * TILE_BYTES, source, is_cached)
    if plan.most_tiles > 2 * plan.ahead:
        half = thread_index() & 7
        later = position + plan.ahead * STEP_KEYS + half * HALF_TILE
        is_wanted = (half < 2) & (later < team.cached_end)
        copy_word(
            _page_entry(team, step + plan.ahead) + 4 * half, team.table + later.to(gl.uint32) // plan.page, is_wanted
        )
    commit_copies()


@gluon.jit
def request_first_tiles(team: Team, buffers: PagedBuffers, plan: PagedPlan) -> None:
    positions = [team.own_position + i // 2 * STEP_KEYS + i % 2 * HALF_TILE for i in indices(2 * plan.ahead)]
    pages = [load_global(team.table + at.to(gl.uint32) // plan.page, at < team.cached_end, (0,))[0] for at in positions]
    for step in gl.static_range(plan.ahead):
        _request_tile((pages[2 * step], pages[2 * step + 1]), team, step, buffers, plan)


@gluon.jit
def request_later_tile(team: Team, step: gl.tensor, buffers: PagedBuffers, plan: PagedPlan) -> None:
    if plan.most_tiles > 2 * plan.ahead:
        _request_tile(load_shared(_page_entry(team, step), 2), team, step, buffers, plan)
    else:
        commit_copies()


@gluon.jit
def finish_own_rows(team: Team, step: gl.tensor, length: gl.tensor, plan: PagedPlan) -> None:
    """Puts the new tokens into their rows and widens the values."""
    own = team.own_granule + stage_offset(step)
    if team.first_position + step * STEP_KEYS + TILE_KEYS > length:
        for i in gl.static_range(4):
            draft = team.own_position + step * STEP_KEYS + i % 2 * HALF_TILE - length
            new = load_shared(
                shared_base() + NEW_ROWS + (draft & 7) * 256 + i // 2 * 128 + (thread_index() & 7) * 16, 4
            )
            store_shared(own + i * HALF_TILE * 128, new, (draft >= 0) & (draft < plan.q_len))
    raw = [load_shared(own + TILE_BYTES + i * HALF_TILE * 128, 4) for i in indices(2)]
    for i in gl.static_range(4):
        granule = (team.own_wide_granule + wide_offset(step) ^ i % 2 * 16) + i // 2 * HALF_TILE * 128
        store_shared(granule, e4m3_to_fp16((raw[i // 2][i % 2 * 2], raw[i // 2][i % 2 * 2 + 1])), True)
