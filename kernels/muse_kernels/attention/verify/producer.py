"""The producers: four warps that bring a split's tiles from the page table to the consumers.

Eight threads share a cache row, which has both KV heads, and each thread has four rows of a tile.
It widens the values that it fetched itself, so producers never wait for one another. Page-table
entries travel with an earlier tile, and are there when they are needed.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.splits import ROW_BYTES, KVSplit, SplitBuffers, end_age
from muse_kernels.attention.verify.plan import (
    DRAFTS,
    KV_STAGES,
    LOAD_THREADS,
    MMA_THREADS,
    NEW_ROWS,
    PAGE_ENTRIES,
    PREPARED_BARRIER,
    TILE_BYTES,
    TILE_KEYS,
    VerifyPlan,
    cached_keys,
    cached_values,
    tile_pipeline,
    tile_position,
    wide_values,
)
from muse_kernels.hopper.barriers import full_barrier, wait_empty, warp_arrive
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.copies import cp_async_4, cp_async_16_zfill, cp_async_commit, cp_async_wait
from muse_kernels.hopper.memory import load_shared, shared_base, store_shared
from muse_kernels.hopper.numbers import e4m3_to_fp16
from muse_kernels.hopper.threads import Registers, bar_sync, no_unroll, pinned, sync_warp, thread_index
from muse_kernels.hopper.wgmma import swizzle_128b

THREAD_ROWS, ROW_STEP = gl.constexpr(4), gl.constexpr(16)
AHEAD = KV_STAGES  # tiles that are requested and not yet widened


class Producer(NamedTuple):
    """A thread's view of the split's first tile."""

    number: gl.tensor  # the tile's number among all that the CTA takes
    position: gl.tensor  # the position of the thread's first row
    vector: gl.tensor  # that row's offset in a tile
    wide_vector: gl.tensor
    oldest: gl.tensor  # the split's oldest position
    table: gl.tensor


@gluon.jit
def _producer_for(split: KVSplit, number: gl.tensor, buffers: SplitBuffers, plan: VerifyPlan) -> Producer:
    row = (thread_index() & LOAD_THREADS - 1) >> 3
    kv_head = thread_index() >> 2 & 1
    # For the second KV head each pair of FP16 vectors is swapped, which keeps the heads on different banks.
    wide = kv_head * TILE_BYTES + swizzle_128b(row, (thread_index() & 3) * 2 + kv_head)
    return Producer(
        number=number,
        position=tile_position(0, split) + row,
        vector=pinned(swizzle_128b(row, thread_index())),
        wide_vector=pinned(wide),
        oldest=gl.minimum(split.length + TILE_KEYS - end_age(split, plan.split), split.length),
        table=buffers.cache.page_table + split.request.to(gl.int64) * buffers.most_pages,
    )


@gluon.jit
def _is_cached(position: gl.tensor, producer: Producer, split: KVSplit) -> gl.tensor:
    return (position - producer.oldest).to(gl.uint32) < (split.length - producer.oldest).to(gl.uint32)


@gluon.jit
def _page_entries(tile: gl.tensor) -> gl.tensor:
    """Returns the address of this thread's four page-table entries for that tile, which are adjacent."""
    tile_entries = shared_base() + PAGE_ENTRIES + (tile & 2 * KV_STAGES - 1) * (4 * TILE_KEYS)
    return tile_entries + (thread_index() & LOAD_THREADS - 8) * 2


@gluon.jit
def _request_tile(
    pages: Registers, producer: Producer, tile: gl.tensor, split: KVSplit, buffers: SplitBuffers, plan: VerifyPlan
) -> None:
    position = producer.position - tile * TILE_KEYS
    targets = cached_keys(producer.number + tile), cached_values(producer.number + tile)
    if tile < split.tiles:
        for i in gl.static_range(THREAD_ROWS):
            row = pages[i].to(gl.uint32) * plan.page + (position + i * ROW_STEP).to(gl.uint32) % plan.page
            at = row.to(gl.int64) * ROW_BYTES
            is_cached = _is_cached(position + i * ROW_STEP, producer, split)
            for cache in gl.static_range(2):
                source = (buffers.cache.v if cache else buffers.cache.k) + (thread_index() & 7) * 16 + at
                cp_async_16_zfill(targets[cache] + producer.vector + i * ROW_STEP * ROW_BYTES, source, is_cached)
    later_row = thread_index() & 7
    later = position - AHEAD * TILE_KEYS + later_row * ROW_STEP
    is_wanted = (later_row < THREAD_ROWS) & (later >= producer.oldest)
    cp_async_4(
        _page_entries(tile + AHEAD) + 4 * later_row, producer.table + later.to(gl.uint32) // plan.page, is_wanted
    )
    cp_async_commit()


@gluon.jit
def _fetch_first_entries(producer: Producer, split: KVSplit, plan: VerifyPlan) -> None:
    for first in gl.static_range(0, AHEAD, 2):
        tile = first + (thread_index() >> 2 & 1)
        row = thread_index() & 3
        position = producer.position - tile * TILE_KEYS + row * ROW_STEP
        entry = producer.table + position.to(gl.uint32) // plan.page
        cp_async_4(_page_entries(tile) + 4 * row, entry, _is_cached(position, producer, split))
    cp_async_commit()
    cp_async_wait(0)


@gluon.jit
def _commit_tile(producer: Producer, tile: gl.tensor, split: KVSplit) -> None:
    """Puts the drafts into their rows and widens the values. The consumers fence these stores."""
    number = producer.number + tile
    keys = cached_keys(number) + producer.vector
    values = cached_values(number) + producer.vector
    wait_empty(tile_pipeline(number), True)  # this also frees the keys' stage that is requested next
    cp_async_wait(AHEAD - 1)
    if split.first_tile + tile == 0:
        draft = producer.position - split.length
        new = shared_base() + NEW_ROWS + (draft & DRAFTS - 1) * (2 * ROW_BYTES) + (thread_index() & 7) * 16
        for i in gl.static_range(2):
            store_shared(values if i else keys, load_shared(new + i * ROW_BYTES, 4), draft < DRAFTS)
    raw = [load_shared(values + i * ROW_STEP * ROW_BYTES, 4) for i in indices(THREAD_ROWS)]
    for i in gl.static_range(2 * THREAD_ROWS):
        vector = (wide_values(number) + producer.wide_vector ^ i % 2 * 16) + i // 2 * ROW_STEP * ROW_BYTES
        store_shared(vector, e4m3_to_fp16((raw[i // 2][i % 2 * 2], raw[i // 2][i % 2 * 2 + 1])), True)
    warp_arrive(full_barrier(tile_pipeline(number)))


@gluon.jit
def load_split(split: KVSplit, number: gl.tensor, buffers: SplitBuffers, plan: VerifyPlan) -> None:
    gl.static_assert(THREAD_ROWS * ROW_STEP == TILE_KEYS and 8 * ROW_STEP == LOAD_THREADS, "eight threads to a row")
    producer = _producer_for(split, number, buffers, plan)
    _fetch_first_entries(producer, split, plan)
    # The first turns only request. One loop for both keeps the code small, and it is fetched cold.
    for tile in range(-AHEAD, split.tiles):
        no_unroll()
        if tile >= 0:
            _commit_tile(producer, tile, split)
        sync_warp()
        _request_tile(load_shared(_page_entries(tile + AHEAD), 4), producer, tile + AHEAD, split, buffers, plan)
        if tile == -1:
            bar_sync(PREPARED_BARRIER, MMA_THREADS + LOAD_THREADS)
