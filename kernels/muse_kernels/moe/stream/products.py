"""The consumers' work on one item: decode, multiply, and store the activations or the expert's output."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import Ring, released, wait_filled
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.mailbox import NEGATIVE_ZERO
from muse_kernels.hopper.memory import load_shared, shared_base, store_global, store_shared
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    as_word,
    effect,
    lane_index,
    pack_bf16,
    sync_threads,
    thread_index,
    zero_registers,
)
from muse_kernels.hopper.wgmma import add_products, core_matrix_descriptor
from muse_kernels.moe.stream.layout import BAND_ROWS, HEADER_BYTES, UNIT_DEPTH, decode_word, load_scales
from muse_kernels.moe.stream.plan import CONSUMER_BARRIER, CONSUMERS, StreamBuffers, StreamPlan
from muse_kernels.moe.stream.schedule import Item, share_of


@gluon.jit
def _add_unit(
    sums: Registers, unit: gl.tensor, activations: gl.tensor, routes: gl.tensor, bases: gl.tensor, plan: StreamPlan
) -> Registers:
    thread = thread_index() & 127
    scales = load_scales(unit, thread, bases, plan.scale_bytes)
    quarters = [load_shared(unit + (quarter * 128 + thread) * 16, 4) for quarter in indices(4)]
    # The pitch is the tile's true width. Columns past it read the next granule's values, and are never stored.
    descriptor = core_matrix_descriptor(activations, routes)
    for first in gl.static_range(0, 4, plan.burst):
        weights = ()
        for word in gl.static_range(4 * plan.burst):
            weights += decode_word(quarters[first + word // 4][word % 4], scales[first + word // 4])
        sums = add_products(sums, weights, descriptor + first * 8 * routes, 2 * routes)
    return sums


@gluon.jit
def _add_k_parts(sums: Registers, item: Item, plan: StreamPlan) -> Registers:
    """The whole sums, in the warpgroups that took the first unit of each step."""
    owners = item.bands * 128
    own = shared_base() + plan.partial_sums + thread_index() * 16
    sync_threads(CONSUMER_BARRIER, CONSUMERS)  # the previous item's have been read
    for i in gl.static_range(len(sums) // 4):
        words = [as_word(sums[4 * i + j]) for j in indices(4)]
        store_shared(own + (i * (CONSUMERS - owners) - owners) * 16, words, thread_index() >= owners)
    sync_threads(CONSUMER_BARRIER, CONSUMERS)
    if thread_index() < owners:
        for part in range(item.k_parts - 1):
            others = ()
            for i in gl.static_range(len(sums) // 4):
                others += load_shared(own + (i * (CONSUMERS - owners) + part * owners) * 16, 4)
            sums = [sums[i] + as_float(others[i]) for i in indices(len(sums))]
    return sums


@gluon.jit
def _store_activations(
    sums: Registers, factor: gl.tensor, item: Item, strip: gl.tensor, buffers: StreamBuffers, plan: StreamPlan
) -> None:
    """A warp's 16 rows are 8 gate rows and their up rows, which give one granule of each route."""
    first_column = 2 * (lane_index() & 3)
    granules = (
        buffers.tiled_h + item.first_route * plan.inner + (strip * item.routes + first_column) * 8 + (lane_index() >> 2)
    )
    for i in gl.static_range(len(sums) // 2):
        gate, up = sums[i // 2 * 4 + i % 2] * factor, sums[i // 2 * 4 + i % 2 + 2] * factor
        activation = pack_bf16(gl.fdiv(gate * up, 1 + gl.exp(-gate)), 0.0)
        is_route = first_column + (i // 2 * 8 + i % 2) < item.routes
        effect("@$3 st.global.b16 [$1], $2;", ",l,r,b", (granules + (i // 2 * 8 + i % 2) * 8, activation, is_route))


@gluon.jit
def _post_outputs(
    sums: Registers, factor: gl.tensor, item: Item, strip: gl.tensor, buffers: StreamBuffers, plan: StreamPlan
) -> None:
    """A thread's two rows are adjacent channels, which make one word of the mailbox."""
    first_column = 2 * (lane_index() & 3)
    slots = buffers.y + (item.first_route + first_column) * (plan.hidden // 2) + strip * 8 + (lane_index() >> 2)
    for i in gl.static_range(len(sums) // 2):
        word = pack_bf16(sums[i // 2 * 4 + i % 2] * factor, sums[i // 2 * 4 + i % 2 + 2] * factor)
        slot, is_route = (
            slots + (i // 2 * 8 + i % 2) * (plan.hidden // 2),
            first_column + (i // 2 * 8 + i % 2) < item.routes,
        )
        store_global(slot, (gl.where(word == 0, NEGATIVE_ZERO, word),), is_route, "st.relaxed.gpu.global")


@gluon.jit
def _multiply(
    item: Item,
    factor: gl.tensor,
    warp: gl.tensor,
    stages: Ring,
    buffers: StreamBuffers,
    plan: StreamPlan,
    WIDTH: gl.constexpr,
) -> Ring:
    band, k_part = share_of(warp >> 2, item)
    header = plan.headers + (warp >> 2) * HEADER_BYTES + (thread_index() & 127) // 4 * 4
    unit, activations = (warp >> 2) * plan.unit_bytes, plan.activations + k_part * UNIT_DEPTH * 2 * item.routes
    wait_filled(stages)
    bases = load_shared(shared_base() + stages.slot * plan.stage_bytes + header, 1)[0]
    sums = zero_registers(WIDTH // 2)
    for _ in range(item.steps):
        stage = shared_base() + stages.slot * plan.stage_bytes
        wait_filled(stages)
        sums = _add_unit(sums, stage + unit, stage + activations, item.routes, bases, plan)
        stages = released(stages)
    if item.k_parts > 1:
        sums = _add_k_parts(sums, item, plan)
    if k_part == 0:
        strip = band * (BAND_ROWS // 16) + (warp & 3)
        if item.is_down:
            _post_outputs(sums, factor, item, strip, buffers, plan)
        else:
            _store_activations(sums, factor, item, strip, buffers, plan)
    return stages


@gluon.jit
def multiply_item(
    item: Item, factor: gl.tensor, warp: gl.tensor, stages: Ring, buffers: StreamBuffers, plan: StreamPlan
) -> Ring:
    """With the narrowest MMA that holds the tile."""
    if plan.tile <= plan.least_width or item.routes <= plan.least_width:
        stages = _multiply(item, factor, warp, stages, buffers, plan, plan.least_width)
    else:
        stages = _multiply(item, factor, warp, stages, buffers, plan, plan.tile)
    return stages
