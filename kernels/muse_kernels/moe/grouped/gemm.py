"""One matrix of every expert times that expert's tiles of routes.

Persistent CTAs draw items from a queue, because routes are spread unevenly. An item is one tile and
a band of the weights for each consumer warp. A producer warp copies both into a ring, 128 of K to a
stage. The consumers decode their bands in registers, as wgmma's A operand, and the tile is B.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import (
    Ring,
    advanced,
    arrive_as_warp,
    arrive_expecting,
    filled_barrier,
    init_ring,
    publish_to_async_units,
    released,
    ring_start,
    wait_emptied,
    wait_filled,
)
from muse_kernels.hopper.compile_time import indices, rounded_up
from muse_kernels.hopper.copies import copy_to_shared
from muse_kernels.hopper.launch import wait_for_inputs
from muse_kernels.hopper.memory import (
    MOST_SHARED_BYTES,
    keep_shared,
    load_global,
    load_shared,
    reserve_shared,
    shared_base,
    store_global,
    store_shared,
)
from muse_kernels.hopper.numbers import pack_bf16
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    count_one,
    from_lane,
    hidden_from_compiler,
    keep_rolled,
    lane_index,
    thread_index,
    warp_index,
    zero_registers,
)
from muse_kernels.moe.grouped.tiles import DOWN_TICKET, GATE_UP_TICKET, ROW_MULTIPLE, numbered_tile, read_groups
from muse_kernels.moe.stream.gathered import place_in_tile
from muse_kernels.moe.stream.layout import BAND_ROWS, HEADER_BYTES, UNIT_DEPTH, StreamMatrices, load_bases, unit_bytes
from muse_kernels.moe.stream.products import add_unit_as_warpgroup, lane_rows_of, swiglu_word

ITEM_BYTES = 16
RING_BYTES = 128


class GroupedTiling(NamedTuple):
    tile: int  # the most routes that share one pass over the weights; a thread has as many sums
    warps: int  # consumers, in whole warpgroups
    ctas_per_sm: int = 1
    stages: int = 6  # at most


class GroupedPlan(NamedTuple):
    n: gl.constexpr
    k: gl.constexpr
    is_gate_up: gl.constexpr
    scale_bytes: gl.constexpr
    unit_bytes: gl.constexpr
    tile: gl.constexpr
    warps: gl.constexpr
    stages: gl.constexpr
    # Offsets in a stage, which starts with the tile. The last two are filled only in an item's first stage.
    units: gl.constexpr
    headers: gl.constexpr
    item: gl.constexpr
    stage_bytes: gl.constexpr
    shared_bytes: gl.constexpr  # the stages, and then their barriers


class GroupedItem(NamedTuple):
    """As the producer hands it to the consumers. One of no rows ends them."""

    rows: gl.tensor
    first_row: gl.tensor
    first_band: gl.tensor
    factor: gl.tensor  # the bits of an FP32


class GroupedBuffers(NamedTuple):
    weights: StreamMatrices
    source: torch.Tensor  # tiles
    target: torch.Tensor  # after SwiGLU, tiles again; after the down projection, plain rows
    counters: torch.Tensor


def plan_grouped(n: int, k: int, is_gate_up: bool, scale_bytes: int, tiling: GroupedTiling) -> GroupedPlan:
    units = tiling.tile * 2 * UNIT_DEPTH.value
    headers = units + tiling.warps * unit_bytes(scale_bytes)
    item = headers + tiling.warps * HEADER_BYTES.value
    stage_bytes = rounded_up(item + ITEM_BYTES, 1024)  # as the swizzle needs
    stages = min(tiling.stages, (MOST_SHARED_BYTES // tiling.ctas_per_sm - 1024) // stage_bytes)
    return GroupedPlan(
        n=n,
        k=k,
        is_gate_up=is_gate_up,
        scale_bytes=scale_bytes,
        unit_bytes=unit_bytes(scale_bytes),
        tile=tiling.tile,
        warps=tiling.warps,
        stages=stages,
        units=units,
        headers=headers,
        item=item,
        stage_bytes=stage_bytes,
        shared_bytes=stages * stage_bytes + RING_BYTES,
    )


@gluon.jit
def _grouped_ring(plan: GroupedPlan) -> Ring:
    return ring_start(shared_base() + plan.stages * plan.stage_bytes, plan.stages)


@gluon.jit
def _grouped_stage(ring: Ring, plan: GroupedPlan) -> gl.tensor:
    return shared_base() + ring.slot * plan.stage_bytes


@gluon.jit
def _post_item(item: GroupedItem, ring: Ring, plan: GroupedPlan) -> None:
    words = item.rows, item.first_row, item.first_band, item.factor
    store_shared(_grouped_stage(ring, plan) + plan.item, words, lane_index() == 0)


@gluon.jit
def _request_item(item: GroupedItem, expert: gl.tensor, ring: Ring, buffers: GroupedBuffers, plan: GroupedPlan) -> Ring:
    """A lane for each band."""
    STEPS: gl.constexpr = plan.k // UNIT_DEPTH
    lane, fetches = lane_index(), lane_index() < plan.warps
    band = (expert * (plan.n // BAND_ROWS) + item.first_band + lane).to(gl.int64)
    header = buffers.weights.bands + band * (HEADER_BYTES + STEPS * plan.unit_bytes)
    source, tile_bytes = buffers.source + item.first_row * plan.k, item.rows * 2 * UNIT_DEPTH
    for step in range(hidden_from_compiler(STEPS)):
        keep_rolled()
        stage, filled = _grouped_stage(ring, plan), filled_barrier(ring)
        wait_emptied(ring, SLEEPS=True)
        if step == 0:
            _post_item(item, ring, plan)
        band_bytes = plan.unit_bytes + gl.where(step == 0, HEADER_BYTES, 0)
        arrive_expecting(filled, tile_bytes + plan.warps * band_bytes, lane == 0)
        copy_to_shared(stage, source + step * item.rows * UNIT_DEPTH, tile_bytes, filled, lane == 0, False)
        if step == 0:
            copy_to_shared(stage + plan.headers + lane * HEADER_BYTES, header, HEADER_BYTES, filled, fetches, False)
        unit = header + (HEADER_BYTES + step * plan.unit_bytes)
        copy_to_shared(stage + plan.units + lane * plan.unit_bytes, unit, plan.unit_bytes, filled, fetches, False)
        ring = advanced(ring)
    return ring


@gluon.jit
def _produce_items(buffers: GroupedBuffers, plan: GroupedPlan) -> None:
    """Neighbouring tickets share a tile, and an expert's tiles follow one another, so both are reread from L2."""
    TILE_ITEMS: gl.constexpr = plan.n // (BAND_ROWS * plan.warps)
    ring, groups, ticket = _grouped_ring(plan), read_groups(buffers.counters, plan.tile), gl.program_id(0)
    next_ticket = buffers.counters + (GATE_UP_TICKET if plan.is_gate_up else DOWN_TICKET)
    while ticket < groups.all_tiles * TILE_ITEMS:
        tile = numbered_tile(groups, ticket // TILE_ITEMS)
        factor = load_global(buffers.weights.factors + tile.expert, True, (0,))[0]
        item = GroupedItem(tile.rows, tile.first_row, ticket % TILE_ITEMS * plan.warps, factor)
        ring = _request_item(item, tile.expert, ring, buffers, plan)
        ticket = gl.num_programs(0) + count_one(next_ticket, "relaxed")
    wait_emptied(ring, SLEEPS=True)
    _post_item(GroupedItem(0, 0, 0, 0), ring, plan)
    arrive_as_warp(filled_barrier(ring))


@gluon.jit
def _store_tile(sums: Registers, item: GroupedItem, warp: gl.tensor, target: gl.tensor, plan: GroupedPlan) -> None:
    """The rows that pad the tile are stored too. They hold garbage, which no other row ever meets."""
    ROWS: gl.constexpr = 4 * len(sums)
    WIDTH: gl.constexpr = plan.n // 2 if plan.is_gate_up else plan.n
    quad = (item.first_band + warp) * (BAND_ROWS // 4) + (lane_index() >> 2)  # of the matrix's rows
    for odd in gl.static_range(2):
        row = (lane_index() & 3) * 2 + odd
        within_tile = place_in_tile(row, ROWS, quad) if plan.is_gate_up else row * WIDTH + 4 * quad
        own = target + (item.first_row * WIDTH + within_tile)
        for group in gl.static_range(ROWS // 8):
            values = lane_rows_of(sums, group, odd, as_float(item.factor))
            if plan.is_gate_up:
                store_global(own + group * 8 * 64, (swiglu_word(values),), True)
            else:
                store_global(own + group * 8 * WIDTH, [pack_bf16(values[i], values[i + 1]) for i in (0, 2)], True)


@gluon.jit
def _multiply_tile(
    item: GroupedItem, ring: Ring, warp: gl.tensor, target: gl.tensor, plan: GroupedPlan, ROWS: gl.constexpr
) -> Ring:
    bases = load_bases(_grouped_stage(ring, plan) + plan.headers + warp * HEADER_BYTES)
    sums = [zero_registers(4) for _ in indices(ROWS // 4)]
    for _ in range(hidden_from_compiler(plan.k // UNIT_DEPTH)):
        keep_rolled()
        stage = _grouped_stage(ring, plan)
        wait_filled(ring)
        sums = add_unit_as_warpgroup(sums, stage + plan.units + warp * plan.unit_bytes, stage, bases, plan.scale_bytes)
        ring = released(ring)
    _store_tile(sums, item, warp, target, plan)
    return ring


@gluon.jit
def _await_item(ring: Ring, plan: GroupedPlan) -> GroupedItem:
    wait_filled(ring)
    rows, first_row, first_band, factor = load_shared(_grouped_stage(ring, plan) + plan.item, 4)
    return GroupedItem(from_lane(rows, 0), first_row, first_band, factor)  # a shuffle shows that all lanes agree


@gluon.jit
def _consume_items(buffers: GroupedBuffers, plan: GroupedPlan) -> None:
    ring, warp = _grouped_ring(plan), warp_index()
    item = _await_item(ring, plan)
    while item.rows > 0:
        for height in gl.static_range(ROW_MULTIPLE, plan.tile + 1, ROW_MULTIPLE):
            if item.rows == height:
                ring = _multiply_tile(item, ring, warp, buffers.target, plan, height)
        item = _await_item(ring, plan)


@gluon.jit
def grouped_gemm_kernel(buffers: GroupedBuffers, plan: GroupedPlan) -> None:
    gl.static_assert(plan.warps == gl.num_warps() and plan.warps % 4 == 0 and plan.tile % ROW_MULTIPLE == 0)
    gl.static_assert(plan.n % (BAND_ROWS * plan.warps) == 0 and plan.k % UNIT_DEPTH == 0)
    shared = reserve_shared(plan.shared_bytes)
    init_ring(_grouped_ring(plan).barriers, plan.stages, 1, plan.warps, thread_index() == 0)
    publish_to_async_units()
    wait_for_inputs()
    gl.warp_specialize([(_consume_items, (buffers, plan)), (_produce_items, (buffers, plan))], [1], [40])
    keep_shared(shared)
