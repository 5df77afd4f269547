"""Both matrices of every expert times that expert's tiles of routes, with the activation between them.

Persistent CTAs draw items from a queue, because routes are spread unevenly. A producer warp copies an
item's tile and weights into a ring, 128 of K to a stage. The consumers decode their N tiles in registers,
as wgmma's A operand, and the tile is B. All the items of the gate and up projections come first, and one of
the down projection waits only for its own expert's.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import (
    PipelineState,
    advance,
    fence_proxy_async,
    full_barrier,
    init_pipeline,
    release,
    wait_empty,
    wait_full,
    warp_arrive,
)
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.launch import grid_dependency_sync
from muse_kernels.hopper.memory import keep_shared, reserve_shared, store_global, store_shared
from muse_kernels.hopper.numbers import pack_pair
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    no_unroll,
    thread_index,
    warp_index,
    zero_registers,
)
from muse_kernels.hopper.wgmma import wgmma_wait
from muse_kernels.moe.formats.dispatch import load_scales
from muse_kernels.moe.grouped.plan import (
    GROUPED_STAGES,
    GROUPED_WARPS,
    ITEM_N,
    SIGNAL_STAGES,
    GroupedBuffers,
    GroupedItem,
    GroupedPlan,
    grouped_pipeline,
    grouped_stage,
    item_k,
    signal_pipeline,
    signal_word,
    tile_buffer,
    wait_item,
)
from muse_kernels.moe.grouped.producer import produce_items, signal_items
from muse_kernels.moe.grouped.tiles import TILE_HEIGHTS
from muse_kernels.moe.layout import HEADER_BYTES, UNIT_K, load_bases, n_tile_factor
from muse_kernels.moe.stream.consumers import acc_by_group, issue_half_unit
from muse_kernels.moe.stream.epilogue import activated_words, load_row_terms, quad_and_column, quad_of
from muse_kernels.moe.stream.gathered import place_in_tile


@gluon.jit
def _store_tile(acc: Registers, item: GroupedItem, warp: gl.tensor, buffers: GroupedBuffers, plan: GroupedPlan) -> None:
    """The rows that pad a tile hold garbage, which no other row ever meets."""
    ROWS: gl.constexpr = 4 * len(acc)
    quad, row = quad_and_column(item.first_n_tile + warp)
    factor = n_tile_factor(as_float(item.factor), item.is_down != 0, item.first_n_tile + warp, plan)
    terms = load_row_terms(
        item.expert, item.is_down != 0, quad, buffers.gate_up, buffers.down, plan.hidden, plan.up_rows
    )
    if item.is_down != 0:
        y = buffers.y + ((item.first_row + row) * plan.hidden + 4 * quad)
        routes_left = item.routes - row
        for i in gl.static_range(ROWS // 4):
            values = quad_of(acc, i // 2, i % 2, factor, terms)
            later = i // 2 * 8 + i % 2
            store_global(
                y + later * plan.hidden,
                [pack_pair(values[j], values[j + 1], plan.form.element) for j in (0, 2)],
                later < routes_left,
            )
    else:
        WORDS: gl.constexpr = 2 * plan.inner // plan.up_rows  # of a quad
        for odd in gl.static_range(2):
            places = [place_in_tile(row + odd, ROWS, WORDS * quad + i) for i in indices(WORDS)]
            h = [buffers.h + (item.first_row * plan.inner + place) for place in places]
            for group in gl.static_range(ROWS // 8):
                words = activated_words(quad_of(acc, group, odd, factor, terms), plan.activation, plan.form.element)
                for i in gl.static_range(WORDS):
                    store_global(h[i] + group * 8 * 64, (words[i],), True)


@gluon.jit
def _multiply_tile(
    item: GroupedItem,
    pipe: PipelineState,
    warp: gl.tensor,
    buffers: GroupedBuffers,
    plan: GroupedPlan,
    ROWS: gl.constexpr,
) -> PipelineState:
    bases = load_bases(grouped_stage(pipe, plan) + plan.headers + warp * HEADER_BYTES)
    upper, lower = zero_registers(ROWS // 2), zero_registers(ROWS // 2)
    for _ in range(item_k(item, plan) // UNIT_K):
        no_unroll()
        unit = grouped_stage(pipe, plan) + warp * plan.unit_bytes
        tile = tile_buffer(pipe, ROWS)
        wait_full(pipe)
        fence_proxy_async()  # the producer gathers x with ordinary copies, and wgmma reads it
        scales = load_scales(unit, bases, plan.form)
        for half in gl.static_range(2):
            upper, lower = issue_half_unit(upper, lower, unit, tile, scales, half, plan.form)
        lower = wgmma_wait(lower, 0)
        pipe = release(pipe)
    _store_tile(acc_by_group(upper, lower), item, warp, buffers, plan)
    return pipe


@gluon.jit
def _report_stored(expert: gl.tensor, signals: PipelineState, plan: GroupedPlan) -> PipelineState:
    wait_empty(signals)
    store_shared(signal_word(signals, plan), (expert,), thread_index() == 0)
    warp_arrive(full_barrier(signals))
    return advance(signals)


@gluon.jit
def _consume_items(buffers: GroupedBuffers, plan: GroupedPlan) -> None:
    pipe = grouped_pipeline(plan)
    signals = signal_pipeline(plan)
    warp = warp_index()
    item = wait_item(pipe, plan)
    while item.rows > 0:
        for i in gl.static_range(len(TILE_HEIGHTS)):
            if item.rows == TILE_HEIGHTS[i]:
                pipe = _multiply_tile(item, pipe, warp, buffers, plan, TILE_HEIGHTS[i])
        if item.is_down == 0:
            signals = _report_stored(item.expert, signals, plan)
        item = wait_item(pipe, plan)
    _report_stored(gl.to_tensor(-1), signals, plan)


@gluon.jit
def grouped_gemm_kernel(buffers: GroupedBuffers, plan: GroupedPlan) -> None:
    gl.static_assert(gl.num_warps() == GROUPED_WARPS and plan.hidden >= ITEM_N and plan.up_rows % ITEM_N == 0)
    shared = reserve_shared(plan.shared_bytes)
    FULL_ARRIVALS: gl.constexpr = 1 + 32  # one for the bulk copies, and one for each lane's copies
    init_pipeline(grouped_pipeline(plan).barriers, GROUPED_STAGES, FULL_ARRIVALS, GROUPED_WARPS, thread_index() == 0)
    init_pipeline(signal_pipeline(plan).barriers, SIGNAL_STAGES, GROUPED_WARPS, 1, thread_index() == 0)
    fence_proxy_async()
    grid_dependency_sync()
    gl.warp_specialize(
        [(_consume_items, (buffers, plan)), (produce_items, (buffers, plan)), (signal_items, (buffers.counters, plan))],
        [1, 1],
        [56, 56],
    )
    keep_shared(shared)
