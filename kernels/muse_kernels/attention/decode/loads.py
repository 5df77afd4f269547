"""A warp's own copies, from the page table to its stage. Eight lanes share a cache row."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.decode.plan import STAGE_VALUES, STEP_KEYS, DecodePlan
from muse_kernels.attention.splits import ROW_BYTES, KVSplit, SplitBuffers, end_age
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.copies import cp_async_16_zfill, cp_async_commit
from muse_kernels.hopper.memory import load_global
from muse_kernels.hopper.threads import lane_index, shuffle
from muse_kernels.hopper.wgmma import SWIZZLE_PERIOD, swizzle_128b


class KeySource(NamedTuple):
    table: gl.tensor  # the request's row
    length: gl.tensor
    end_age: gl.tensor


@gluon.jit
def key_source(split: KVSplit, buffers: SplitBuffers, plan: DecodePlan) -> KeySource:
    table = buffers.cache.page_table + split.request.to(gl.int64) * buffers.most_pages
    return KeySource(table, split.length, end_age(split, plan.split))


@gluon.jit
def _lane_age(first_age: gl.tensor) -> gl.tensor:
    return first_age + (lane_index() & STEP_KEYS - 1)


@gluon.jit
def load_page(first_age: gl.tensor, source: KeySource, plan: DecodePlan) -> gl.tensor:
    """Loads the page of this lane's key in that step. It is -1 if the key is not cached, or is not the split's."""
    age = _lane_age(first_age)
    entry = source.table + (source.length - age).to(gl.uint32) // plan.page
    return load_global(entry, (age > 0) & (age < source.end_age), (-1,))[0]


@gluon.jit
def request_rows(
    stage: gl.tensor, page: gl.tensor, first_age: gl.tensor, source: KeySource, buffers: SplitBuffers, plan: DecodePlan
) -> None:
    if first_age < source.end_age:
        lane_row = page * plan.page + ((source.length - _lane_age(first_age)).to(gl.uint32) % plan.page).to(gl.int32)
        keys = [4 * i + (lane_index() >> 3) for i in indices(STEP_KEYS // 4)]
        rows = [shuffle(lane_row, key) for key in keys]
        for is_value in gl.static_range(2):
            cache = (buffers.cache.v if is_value else buffers.cache.k) + (lane_index() & 7) * 16
            for i in gl.static_range(len(rows)):
                at = is_value * STAGE_VALUES + swizzle_128b(keys[i % 2], lane_index()) + i // 2 * SWIZZLE_PERIOD
                cp_async_16_zfill(stage + at, cache + rows[i].to(gl.int64) * ROW_BYTES, rows[i] >= 0)
    cp_async_commit()
