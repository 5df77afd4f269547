"""The consumers' work on a tall tile, whose weights are worth decoding only once for all its routes.

A thread has registers for the sums of just one strip. So the two warps of an N tile take a strip each, where in a
shorter tile they split K, and a stage has one unit of each N tile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import PipelineState, release, wait_full
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.mailbox import post_words
from muse_kernels.hopper.memory import shared_base, store_global, store_global_half
from muse_kernels.hopper.numbers import pack_pair
from muse_kernels.hopper.threads import Registers, no_unroll, zero_registers
from muse_kernels.hopper.wgmma import SWIZZLE_PERIOD, wgmma_async, wgmma_wait
from muse_kernels.moe.formats.dispatch import decode_word, load_scales
from muse_kernels.moe.layout import HEADER_BYTES, QUARTER_BYTES, load_bases, load_codes, n_tile_factor
from muse_kernels.moe.stream.epilogue import activated, load_row_terms, quad_and_column, scaled_rows
from muse_kernels.moe.stream.gathered import place_in_tile
from muse_kernels.moe.stream.plan import GATHERED_N_TILES, StreamBuffers, StreamPlan, tile_rows
from muse_kernels.moe.stream.schedule import WorkItem, existing_n_tiles


@gluon.jit
def _wgmma_strip(
    acc: Registers, unit: gl.tensor, strip: gl.tensor, halves: Registers, bases: Registers, plan: StreamPlan
) -> Registers:
    """Adds the product of one strip of a unit. `halves` has the addresses of the tile's two blocks of 64 channels."""
    scales = load_scales(unit, bases, plan.form)
    for half in gl.static_range(2):
        codes = load_codes(unit + strip * QUARTER_BYTES, 2 * half)
        strip_scales = [
            gl.where(strip == 0, scales[2 * half][i], scales[2 * half + 1][i]) for i in indices(len(scales[0]))
        ]
        for first in gl.static_range(0, 4, 2):
            a = decode_word(codes[first], strip_scales, plan.form) + decode_word(
                codes[first + 1], strip_scales, plan.form
            )
            acc = wgmma_wait(wgmma_async(acc, a, halves[half] + 32 * first, plan.form.element), 1)
    return wgmma_wait(acc, 0)


@gluon.jit
def _store_strip(
    acc: Registers,
    n_tile: gl.tensor,
    strip: gl.tensor,
    factor: gl.tensor,
    item: WorkItem,
    buffers: StreamBuffers,
    plan: StreamPlan,
) -> None:
    """A lane has half of its quad: one channel's gate and up, or else two channels."""
    quad, column = quad_and_column(n_tile)
    factor = n_tile_factor(factor, item.is_down, n_tile, plan)
    terms = load_row_terms(item.expert, item.is_down, quad, buffers.gate_up, buffers.down, plan.hidden, plan.up_rows)
    terms = [gl.where(strip == 0, terms[i], terms[4 + i]) for i in indices(len(terms) // 2)]
    if item.is_down:
        y = buffers.y + ((item.first_route + column) * (plan.hidden // 2) + 2 * quad + strip)
        for i in gl.static_range(len(acc) // 2):
            low, high = scaled_rows((acc[i // 2 * 4 + i % 2], acc[i // 2 * 4 + i % 2 + 2]), factor, terms)
            later = i // 2 * 8 + i % 2
            post_words(
                y + later * (plan.hidden // 2), (pack_pair(low, high, plan.form.element),), column + later < item.routes
            )
    else:
        IS_GATED: gl.constexpr = plan.up_rows > plan.inner
        for odd in gl.static_range(2):
            h = buffers.h + (item.first_route * plan.inner + (strip if IS_GATED else 0))
            h += place_in_tile(column + odd, tile_rows(item.routes), quad if IS_GATED else 2 * quad + strip)
            for group in gl.static_range(len(acc) // 4):
                rows = scaled_rows((acc[4 * group + odd], acc[4 * group + odd + 2]), factor, terms)
                channels = activated(rows, plan.activation)
                word = pack_pair(channels[0], 0.0 if IS_GATED else channels[len(channels) - 1], plan.form.element)
                if not IS_GATED:
                    store_global(h + group * 8 * 64, (word,), 8 * group < item.routes)
                elif 8 * group < item.routes:
                    store_global_half(h + group * 8 * 64, word)


@gluon.jit
def consume_tall_item(
    item: WorkItem,
    factor: gl.tensor,
    warp: gl.tensor,
    pipe: PipelineState,
    buffers: StreamBuffers,
    plan: StreamPlan,
    ROWS: gl.constexpr,
) -> PipelineState:
    """`ROWS` may be more than the tile has. What lies past it in the stage gives sums that are never stored."""
    gl.static_assert(plan.tall_activations % SWIZZLE_PERIOD == 0 and gl.num_warps() == 2 * GATHERED_N_TILES)
    n_tile = warp & GATHERED_N_TILES - 1
    strip = warp // GATHERED_N_TILES
    wait_full(pipe)
    bases = load_bases(shared_base() + pipe.stage * plan.stage_bytes + n_tile * HEADER_BYTES)
    acc = zero_registers(ROWS // 2)
    for _ in range(item.steps):
        no_unroll()
        stage = shared_base() + pipe.stage * plan.stage_bytes
        halves = stage + plan.tall_activations, stage + plan.tall_activations + tile_rows(item.routes) * 128
        wait_full(pipe)
        acc = _wgmma_strip(acc, stage + plan.units + n_tile * plan.unit_bytes, strip, halves, bases, plan)
        pipe = release(pipe)
    if not plan.is_ragged or n_tile < existing_n_tiles(item, plan):
        _store_strip(acc, item.first_n_tile + n_tile, strip, factor, item, buffers, plan)
    return pipe
