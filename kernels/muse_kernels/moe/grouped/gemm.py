"""Both matrices of every expert times that expert's tiles of routes, with SwiGLU between them.

Persistent CTAs draw items from a queue, because routes are spread unevenly. A producer warp copies an
item's tile and weights into a ring, 128 of K to a stage. The consumers decode their bands in registers,
as wgmma's A operand, and the tile is B. All the items of the gate and up projections come first, and
one of the down projection waits only for its own expert's.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import (
    Ring,
    advanced,
    arrive_as_warp,
    filled_barrier,
    init_ring,
    publish_to_async_units,
    released,
    wait_emptied,
    wait_filled,
)
from muse_kernels.hopper.launch import wait_for_inputs
from muse_kernels.hopper.memory import keep_shared, reserve_shared, store_global, store_shared
from muse_kernels.hopper.numbers import pack_bf16
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    keep_rolled,
    lane_index,
    thread_index,
    warp_index,
    zero_registers,
)
from muse_kernels.hopper.wgmma import await_products
from muse_kernels.moe.grouped.plan import (
    GROUPED_STAGES,
    GROUPED_WARPS,
    ITEM_N,
    SIGNAL_SLOTS,
    GroupedBuffers,
    GroupedItem,
    GroupedPlan,
    await_item,
    grouped_ring,
    grouped_stage,
    item_k,
    signal_ring,
    signal_word,
    tile_buffer,
)
from muse_kernels.moe.grouped.producer import produce_items, signal_items
from muse_kernels.moe.grouped.tiles import TILE_HEIGHTS
from muse_kernels.moe.stream.gathered import place_in_tile
from muse_kernels.moe.stream.layout import BAND_ROWS, HEADER_BYTES, UNIT_DEPTH, load_bases, load_scales
from muse_kernels.moe.stream.products import lane_rows_of, start_half_unit, sums_by_group, swiglu_word


@gluon.jit
def _store_tile(
    sums: Registers, item: GroupedItem, warp: gl.tensor, buffers: GroupedBuffers, plan: GroupedPlan
) -> None:
    """The rows that pad the tile are stored too. They hold garbage, which no other row ever meets."""
    ROWS: gl.constexpr = 4 * len(sums)
    quad = (item.first_band + warp) * (BAND_ROWS // 4) + (lane_index() >> 2)  # of the matrix's rows
    row, factor = (lane_index() & 3) * 2, as_float(item.factor)
    if item.is_down != 0:
        y = buffers.x + ((item.first_row + row) * plan.hidden + 4 * quad)
        for i in gl.static_range(ROWS // 4):
            values = lane_rows_of(sums, i // 2, i % 2, factor)
            words = [pack_bf16(values[j], values[j + 1]) for j in (0, 2)]
            store_global(y + (i // 2 * 8 + i % 2) * plan.hidden, words, True)
    else:
        for odd in gl.static_range(2):
            h = buffers.h + (item.first_row * plan.inner + place_in_tile(row + odd, ROWS, quad))
            for group in gl.static_range(ROWS // 8):
                store_global(h + group * 8 * 64, (swiglu_word(lane_rows_of(sums, group, odd, factor)),), True)


@gluon.jit
def _multiply_tile(
    item: GroupedItem, ring: Ring, warp: gl.tensor, buffers: GroupedBuffers, plan: GroupedPlan, ROWS: gl.constexpr
) -> Ring:
    bases = load_bases(grouped_stage(ring, plan) + plan.headers + warp * HEADER_BYTES)
    upper, lower = zero_registers(ROWS // 2), zero_registers(ROWS // 2)
    for _ in range(item_k(item, plan) // UNIT_DEPTH):
        keep_rolled()
        unit, tile = grouped_stage(ring, plan) + warp * plan.unit_bytes, tile_buffer(ring, ROWS)
        wait_filled(ring)
        scales = load_scales(unit, bases, plan.scale_bytes)
        for half in gl.static_range(2):
            upper, lower = start_half_unit(upper, lower, unit, tile, scales, half)
        lower = await_products(lower, 0)
        ring = released(ring)
    _store_tile(sums_by_group(upper, lower), item, warp, buffers, plan)
    return ring


@gluon.jit
def _report_stored(expert: gl.tensor, signals: Ring, plan: GroupedPlan) -> Ring:
    wait_emptied(signals)
    store_shared(signal_word(signals, plan), (expert,), thread_index() == 0)
    arrive_as_warp(filled_barrier(signals))
    return advanced(signals)


@gluon.jit
def _consume_items(buffers: GroupedBuffers, plan: GroupedPlan) -> None:
    ring, signals, warp = grouped_ring(plan), signal_ring(plan), warp_index()
    item = await_item(ring, plan)
    while item.rows > 0:
        for i in gl.static_range(len(TILE_HEIGHTS)):
            if item.rows == TILE_HEIGHTS[i]:
                ring = _multiply_tile(item, ring, warp, buffers, plan, TILE_HEIGHTS[i])
        if item.is_down == 0:
            signals = _report_stored(item.expert, signals, plan)
        item = await_item(ring, plan)
    _report_stored(gl.to_tensor(-1), signals, plan)


@gluon.jit
def grouped_gemm_kernel(buffers: GroupedBuffers, plan: GroupedPlan) -> None:
    gl.static_assert(gl.num_warps() == GROUPED_WARPS and plan.hidden % ITEM_N == 0 and plan.inner % ITEM_N == 0)
    shared = reserve_shared(plan.shared_bytes)
    init_ring(grouped_ring(plan).barriers, GROUPED_STAGES, 1, GROUPED_WARPS, thread_index() == 0)
    init_ring(signal_ring(plan).barriers, SIGNAL_SLOTS, GROUPED_WARPS, 1, thread_index() == 0)
    publish_to_async_units()
    wait_for_inputs()
    gl.warp_specialize(
        [(_consume_items, (buffers, plan)), (produce_items, (buffers, plan)), (signal_items, (buffers.counters, plan))],
        [1, 1],
        [40, 40],
    )
    keep_shared(shared)
