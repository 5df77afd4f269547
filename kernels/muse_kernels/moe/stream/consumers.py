"""The consumers' work on one item: decode, multiply, and store the activations or the expert's output.

A warp takes one unit of every stage. Its sums are a list over groups of eight routes and the
N tile's two strips, each with the four values of one MMA. The warps that share an N tile add theirs
at the end.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import (
    PipelineState,
    fence_proxy_async,
    mbarrier_wait,
    release,
    wait_full,
    warp_arrive,
)
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.mailbox import post_words
from muse_kernels.hopper.memory import load_shared, shared_base, store_global, store_shared
from muse_kernels.hopper.mma import mma
from muse_kernels.hopper.numbers import pack_pair
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    as_word,
    bar_sync,
    bfind,
    lane_index,
    no_unroll,
    opaque,
    zero_registers,
)
from muse_kernels.hopper.wgmma import SWIZZLE_PERIOD, wgmma_async, wgmma_wait
from muse_kernels.moe.formats.dispatch import decode_word, load_scales
from muse_kernels.moe.layout import HEADER_BYTES, UNIT_K, WeightFormat, load_bases, load_codes, n_tile_factor
from muse_kernels.moe.stream.epilogue import activated_words, load_row_terms, quad_and_column, quad_of
from muse_kernels.moe.stream.gathered import place_in_tile
from muse_kernels.moe.stream.plan import (
    CONSUMER_BARRIER,
    CONSUMER_THREADS,
    CONSUMER_WARPS,
    GATHERED_N_TILES,
    ROW_PADDING,
    SHORT_ROUTES,
    StreamBuffers,
    StreamPlan,
    tile_rows,
)
from muse_kernels.moe.stream.schedule import WorkItem, existing_k_slices, existing_n_tiles
from muse_kernels.moe.stream.single_route import add_unit, as_first_column, load_route
from muse_kernels.moe.stream.tall import consume_tall_item
from muse_kernels.moe.stream.work_ring import summed_barrier


@gluon.jit
def _mma_unit(acc: Registers, unit: gl.tensor, rows: Registers, bases: Registers, plan: StreamPlan) -> Registers:
    """Adds a unit's product by `mma.sync`. `rows` has the address of this lane's activations in each group."""
    scales = load_scales(unit, bases, plan.form)
    for half in gl.static_range(2):
        codes = [load_codes(unit, 2 * half + strip) for strip in indices(2)]
        for pair in gl.static_range(2):
            words = [[codes[strip][2 * pair + word] for word in indices(2)] for strip in indices(2)]
            a = [
                [decode_word(word, scales[2 * half + strip], plan.form) for word in words[strip]]
                for strip in indices(2)
            ]
            added: Registers = ()
            for group in gl.static_range(len(rows)):
                b = load_shared(rows[group] + 128 * half + 16 * pair, 4)
                firsts = [
                    mma(acc[2 * group + strip], a[strip][0], b[0], b[1], plan.form.element) for strip in indices(2)
                ]
                added += [mma(firsts[strip], a[strip][1], b[2], b[3], plan.form.element) for strip in indices(2)]
            acc = added
    return acc


@gluon.jit
def issue_half_unit(
    upper: Registers,
    lower: Registers,
    unit: gl.tensor,
    tile: gl.tensor,
    scales: Registers,
    HALF: gl.constexpr,
    form: WeightFormat,
) -> tuple[Registers, Registers]:
    """Each strip is decoded while the other is multiplied. The lower one's last products are left running."""
    GROUPS: gl.constexpr = len(upper) // 4
    codes = [load_codes(unit, 2 * HALF + strip) for strip in indices(2)]
    for first in gl.static_range(0, 4, 2):
        b = tile + HALF * GROUPS * 1024 + 32 * first
        a = [decode_word(codes[0][first + i], scales[2 * HALF], form) for i in indices(2)]
        upper = wgmma_async(upper, [a[i // 4][i % 4] for i in indices(4 * 2)], b, form.element)
        lower = wgmma_wait(lower, 1)
        a = [decode_word(codes[1][first + i], scales[2 * HALF + 1], form) for i in indices(2)]
        lower = wgmma_async(lower, [a[i // 4][i % 4] for i in indices(4 * 2)], b, form.element)
        upper = wgmma_wait(upper, 1)
    return upper, lower


@gluon.jit
def acc_by_group(upper: Registers, lower: Registers) -> Registers:
    """Reorders the two strips' wgmma accumulators into one MMA accumulator for each group and strip."""
    return [[(lower if i % 2 else upper)[i // 2 * 4 + j] for j in indices(4)] for i in indices(len(upper) // 2)]


@gluon.jit
def _wgmma_unit(acc: Registers, unit: gl.tensor, tile: gl.tensor, bases: Registers, plan: StreamPlan) -> Registers:
    """Adds a unit's product by wgmma. The four warps have four N tiles and the same K.

    This pays from two groups on, because the product runs beside the decoding.
    """
    scales = load_scales(unit, bases, plan.form)
    upper, lower = [[acc[i // 4 * 2 + strip][i % 4] for i in indices(2 * len(acc))] for strip in indices(2)]
    for half in gl.static_range(2):
        upper, lower = issue_half_unit(upper, lower, unit, tile, scales, half, plan.form)
    return acc_by_group(upper, wgmma_wait(lower, 0))


@gluon.jit
def _reduce_k_slices(
    acc: Registers,
    stage: gl.tensor,
    n_tile: gl.tensor,
    k_slice: gl.tensor,
    item: WorkItem,
    work_pipe: PipelineState,
    plan: StreamPlan,
) -> Registers:
    """Gives each N tile's first warp the whole sums. The other warps hand theirs over in the item's last stage."""
    if len(acc) * 512 <= plan.unit_bytes:  # each warp overwrites only the unit that it has just read
        pitch = plan.unit_bytes
        first = n_tile * item.k_slices + 1
    else:
        pitch = len(acc) * 512
        first = n_tile * (item.k_slices - 1)
        bar_sync(CONSUMER_BARRIER, CONSUMER_THREADS)
    parts = stage + plan.units + first * pitch + lane_index() * 16
    summed = summed_barrier(work_pipe, plan)
    for i in gl.static_range(len(acc)):
        store_shared(parts + (k_slice - 1) * pitch + i * 512, [as_word(value) for value in acc[i]], k_slice > 0)
    fence_proxy_async()
    warp_arrive(summed)
    if k_slice == 0:
        mbarrier_wait(summed, work_pipe.phase)
        # Only a single group can be a fine item. Knowing the count keeps the loop out of the larger tiles' code.
        IS_KNOWN: gl.constexpr = len(acc) > 2 and (plan.gathers or plan.up_n_tiles == plan.down_n_tiles)
        N_TILES: gl.constexpr = GATHERED_N_TILES if plan.gathers else plan.up_n_tiles
        for part in range(CONSUMER_WARPS // N_TILES - 1 if IS_KNOWN else opaque(item.k_slices - 1)):
            no_unroll()
            others = [load_shared(parts + part * pitch + i * 512, 4) for i in indices(len(acc))]
            acc = [[acc[i][j] + as_float(others[i][j]) for j in indices(4)] for i in indices(len(acc))]
    return acc


@gluon.jit
def _store_route(
    rows: Registers,
    column: gl.tensor,
    quad: gl.tensor,
    item: WorkItem,
    buffers: StreamBuffers,
    plan: StreamPlan,
    IS_GATHERED: gl.constexpr,
) -> None:
    route = item.first_route + column
    if item.is_down:
        words = [pack_pair(rows[2 * strip], rows[2 * strip + 1], plan.form.element) for strip in indices(2)]
        post_words(buffers.y + (route * (plan.hidden // 2) + 2 * quad), words, column < item.routes)
    else:
        pairs = activated_words(rows, plan.activation, plan.form.element)
        for i in gl.static_range(len(pairs)):
            word = len(pairs) * quad + i
            if IS_GATHERED:
                at = item.first_route * plan.inner + place_in_tile(column, tile_rows(item.routes), word)
            else:
                at = route * plan.inner + 2 * word
            store_global(buffers.h + at, (pairs[i],), column < item.routes)


@gluon.jit
def _next_stage(step: gl.tensor, item: WorkItem, pipe: PipelineState) -> PipelineState:
    """Moves on to the item's next stage. Its last stage is not released, because the partial sums need it."""
    if step < item.steps - 1:
        pipe = release(pipe)
        wait_full(pipe)
    return pipe


@gluon.jit
def _consume_item_of(
    item: WorkItem,
    factor: gl.tensor,
    warp: gl.tensor,
    pipe: PipelineState,
    work_pipe: PipelineState,
    buffers: StreamBuffers,
    plan: StreamPlan,
    GROUPS: gl.constexpr,
) -> PipelineState:
    """Multiplies and stores an item whose routes fill `GROUPS` groups of eight."""
    n_tile = warp & item.n_tiles - 1
    k_slice = warp >> bfind(item.n_tiles)
    unit = plan.units + (n_tile * item.k_slices + k_slice) * plan.unit_bytes
    IS_GATHERED: gl.constexpr = plan.gathers and plan.plain_routes < 8 * GROUPS
    if IS_GATHERED:
        gl.static_assert(plan.stage_bytes % SWIZZLE_PERIOD == 0 and plan.activations % SWIZZLE_PERIOD == 0)
        tile = plan.activations + k_slice * GROUPS * 2048
    else:
        # Lanes past the tile's last route read that route again, and what they sum is never stored.
        columns = [gl.minimum(8 * group + (lane_index() >> 2), item.routes - 1) for group in indices(GROUPS)]
        within_row = plan.activations + k_slice * 2 * UNIT_K + (lane_index() & 3) * 32
        rows = [within_row + column * (item.k_slices * 2 * UNIT_K + ROW_PADDING) for column in columns]

    wait_full(pipe)
    stage = shared_base() + pipe.stage * plan.stage_bytes
    bases = load_bases(stage + n_tile * HEADER_BYTES)
    acc = [zero_registers(4) for _ in indices(2 * GROUPS)]
    steps = item.steps
    if plan.is_ragged:
        steps -= (k_slice >= existing_k_slices(item, steps - 1, plan)).to(gl.int32)
    if GROUPS == 1 and (plan.tile == 1 or item.routes == 1):
        sums = zero_registers(4)
        route = plan.activations + k_slice * 2 * UNIT_K
        for step in range(steps):
            no_unroll()
            stage = shared_base() + pipe.stage * plan.stage_bytes
            sums = add_unit(sums, stage + unit, load_route(stage + route, plan.form), bases, plan.form)
            pipe = _next_stage(step, item, pipe)
        acc = as_first_column(sums, plan.form)
    else:
        for step in range(steps):
            no_unroll()
            stage = shared_base() + pipe.stage * plan.stage_bytes
            if IS_GATHERED:
                acc = _wgmma_unit(acc, stage + unit, stage + tile, bases, plan)
            else:
                acc = _mma_unit(acc, stage + unit, [stage + row for row in rows], bases, plan)
            pipe = _next_stage(step, item, pipe)
    stores = k_slice == 0
    nearest_n_tile = n_tile
    if plan.is_ragged:
        stage = shared_base() + pipe.stage * plan.stage_bytes
        exists = n_tile < existing_n_tiles(item, plan)
        stores &= exists
        nearest_n_tile = gl.where(exists, n_tile, 0)
    quad, column = quad_and_column(item.first_n_tile + nearest_n_tile)
    terms = load_row_terms(item.expert, item.is_down, quad, buffers.gate_up, buffers.down, plan.hidden, plan.up_rows)
    acc = _reduce_k_slices(acc, stage, n_tile, k_slice, item, work_pipe, plan)
    pipe = release(pipe)

    if stores:
        factor = n_tile_factor(factor, item.is_down, item.first_n_tile + n_tile, plan)
        for i in gl.static_range(2 * GROUPS):
            products = quad_of(acc, i // 2, i % 2, factor, terms)
            _store_route(products, column + i // 2 * 8 + i % 2, quad, item, buffers, plan, IS_GATHERED)
    return pipe


@gluon.jit
def consume_item(
    item: WorkItem,
    factor: gl.tensor,
    warp: gl.tensor,
    pipe: PipelineState,
    work_pipe: PipelineState,
    buffers: StreamBuffers,
    plan: StreamPlan,
) -> PipelineState:
    """Runs the version of the code that has the fewest MMAs that hold the item's tile."""
    for groups in gl.static_range(1, (min(plan.tile, SHORT_ROUTES) + 7) // 8 + 1):
        if plan.tile <= 8 or (item.routes + 7) >> 3 == groups:
            pipe = _consume_item_of(item, factor, warp, pipe, work_pipe, buffers, plan, groups)
    for rows in gl.static_range(SHORT_ROUTES + 8, plan.tile + 1, 16):
        if (item.routes > SHORT_ROUTES) & ((item.routes + 15) >> 4 == rows // 16):
            pipe = consume_tall_item(item, factor, warp, pipe, buffers, plan, rows)
            warp_arrive(summed_barrier(work_pipe, plan))  # this barrier has a phase for every item
    return pipe
