"""What the grouped GEMM knows at compile time, its buffers, and how its warps hand items to one another."""

from typing import NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import PipelineState, make_pipeline_state, wait_full
from muse_kernels.hopper.compile_time import rounded_up
from muse_kernels.hopper.memory import load_shared, shared_base, store_shared
from muse_kernels.hopper.shared_layout import SharedLayout
from muse_kernels.hopper.threads import opaque, shuffle
from muse_kernels.hopper.wgmma import SWIZZLE_PERIOD
from muse_kernels.moe.grouped.tiles import MOST_TILE_ROWS
from muse_kernels.moe.layout import HEADER_BYTES, TILE_N, UNIT_K, StreamMatrices, WeightFormat, unit_bytes
from muse_kernels.moe.problem import Activation
from muse_kernels.moe.stream.weights import StreamExperts

GROUPED_WARPS = gl.constexpr(8)  # consumers, with an N tile of the weights each
ITEM_N = gl.constexpr(GROUPED_WARPS * TILE_N)
ITEM_BYTES = 32
LEAST_DRAWN_STEPS = 8  # for each work index. Drawing the next takes about 2 microseconds, which the ring must cover.
# Short tiles stream their weights quickly and need every stage. Taller ones share a buffer between two stages.
GROUPED_STAGES, TILE_BUFFERS = gl.constexpr(6), gl.constexpr(3)
TILE_BUFFER_BYTES = gl.constexpr(MOST_TILE_ROWS * 2 * UNIT_K)
SHORT_TILE_ROWS = gl.constexpr(MOST_TILE_ROWS // 2)
SIGNAL_STAGES = gl.constexpr(2)
# The end of shared memory, from `GroupedPlan.barriers` on.
GROUPED_TAIL = SharedLayout(stage_barriers=128, signal_barriers=64, signal_words=64)
SIGNAL_BARRIERS_AT = gl.constexpr(GROUPED_TAIL["signal_barriers"])
SIGNAL_WORDS_AT = gl.constexpr(GROUPED_TAIL["signal_words"])


class GroupedPlan(NamedTuple):
    hidden: gl.constexpr
    padded_hidden: gl.constexpr  # rounded up to whole units. The rows of x are that long.
    inner: gl.constexpr
    lead: gl.constexpr
    up_rows: gl.constexpr
    experts: gl.constexpr
    down_passes: gl.constexpr  # neighbouring down items that share a work index
    form: WeightFormat
    unit_bytes: gl.constexpr
    evict_first: gl.constexpr  # the weights are the first to leave L2
    activation: Activation
    # Offsets in a stage, which starts with the units. These two parts are filled only in an item's first stage.
    headers: gl.constexpr
    item: gl.constexpr
    stage_bytes: gl.constexpr
    barriers: gl.constexpr  # after the tiles' buffers and the stages
    shared_bytes: gl.constexpr


class GroupedBuffers(NamedTuple):
    gate_up: StreamMatrices
    down: StreamMatrices
    x: torch.Tensor  # a row for each token, with its words in the order of a tile's row
    row_tokens: torch.Tensor  # the token of each sorted row
    tile_table: torch.Tensor
    h: torch.Tensor  # tiles, after the activation
    y: torch.Tensor  # the sorted rows of the output
    counters: torch.Tensor


class GroupedItem(NamedTuple):
    """One tile times an N tile for each consumer. An item with no rows tells the consumers to stop."""

    rows: gl.tensor
    first_row: gl.tensor
    first_n_tile: gl.tensor
    factor: gl.tensor  # the bits of an FP32
    expert: gl.tensor
    is_down: gl.tensor  # 0 or 1
    routes: gl.tensor  # the rows that are no padding


def plan_grouped(weights: StreamExperts, evict_first: bool) -> GroupedPlan:
    hidden = len(weights.norm.gain)
    inner = weights.inner
    scale_bytes = weights.form.scale_bytes
    stage = SharedLayout(
        units=GROUPED_WARPS * unit_bytes(scale_bytes), headers=GROUPED_WARPS * HEADER_BYTES, item=ITEM_BYTES
    )
    stage_bytes = rounded_up(stage.size, 128)
    smem = SharedLayout(
        tiles=TILE_BUFFERS * TILE_BUFFER_BYTES, stages=GROUPED_STAGES * stage_bytes, tail=GROUPED_TAIL.size
    )
    return GroupedPlan(
        hidden=hidden,
        padded_hidden=rounded_up(hidden, UNIT_K.value),
        inner=inner,
        lead=weights.lead,
        up_rows=weights.up_rows,
        experts=len(weights.down.packed),
        down_passes=triton.cdiv(LEAST_DRAWN_STEPS * UNIT_K.value, inner),
        form=weights.form,
        unit_bytes=unit_bytes(scale_bytes),
        evict_first=evict_first,
        activation=weights.activation,
        headers=stage["headers"],
        item=stage["item"],
        stage_bytes=stage_bytes,
        barriers=smem["tail"],
        shared_bytes=smem.size,
    )


@gluon.jit
def grouped_pipeline(plan: GroupedPlan) -> PipelineState:
    return make_pipeline_state(shared_base() + plan.barriers, GROUPED_STAGES)


@gluon.jit
def grouped_stage(pipe: PipelineState, plan: GroupedPlan) -> gl.tensor:
    return shared_base() + TILE_BUFFERS * TILE_BUFFER_BYTES + pipe.stage * plan.stage_bytes


@gluon.jit
def tile_buffer(pipe: PipelineState, rows: gl.tensor) -> gl.tensor:
    gl.static_assert(GROUPED_STAGES == 2 * TILE_BUFFERS and TILE_BUFFER_BYTES // 2 % SWIZZLE_PERIOD == 0)
    is_second = pipe.stage >= TILE_BUFFERS
    buffer = shared_base() + gl.where(is_second, pipe.stage - TILE_BUFFERS, pipe.stage) * TILE_BUFFER_BYTES
    return buffer + gl.where(is_second & (rows <= SHORT_TILE_ROWS), TILE_BUFFER_BYTES // 2, 0)


@gluon.jit
def signal_pipeline(plan: GroupedPlan) -> PipelineState:
    """Returns the ring from the consumers to the warp that signals.

    A stage has the expert whose item has been stored, or -1 at the end.
    """
    return make_pipeline_state(grouped_pipeline(plan).barriers + SIGNAL_BARRIERS_AT, SIGNAL_STAGES)


@gluon.jit
def signal_word(signals: PipelineState, plan: GroupedPlan) -> gl.tensor:
    return grouped_pipeline(plan).barriers + SIGNAL_WORDS_AT + 4 * signals.stage


@gluon.jit
def item_k(item: GroupedItem, plan: GroupedPlan) -> gl.tensor:
    return opaque(gl.where(item.is_down != 0, plan.inner, plan.padded_hidden))


@gluon.jit
def post_item(item: GroupedItem, pipe: PipelineState, plan: GroupedPlan) -> None:
    address = grouped_stage(pipe, plan) + plan.item
    store_shared(address, (item.rows, item.first_row, item.first_n_tile, item.factor), True)
    store_shared(address + 16, (item.expert, item.is_down, item.routes, 0), True)


@gluon.jit
def wait_item(pipe: PipelineState, plan: GroupedPlan) -> GroupedItem:
    wait_full(pipe)
    rows, first_row, first_n_tile, factor = load_shared(grouped_stage(pipe, plan) + plan.item, 4)
    expert, is_down, routes, _ = load_shared(grouped_stage(pipe, plan) + plan.item + 16, 4)
    # A shuffle shows the assembler that all lanes agree.
    return GroupedItem(shuffle(rows, 0), first_row, first_n_tile, factor, expert, shuffle(is_down, 0), routes)
