"""A single route times a unit, with the scales applied to the sums and not to the weights.

It needs only one of an MMA's eight columns, so the others keep the scale blocks apart. Column 2t + half has the
activations of block t of that half of the unit, and zeros for the other blocks. Lane 4g + t then gets the sums of
exactly the blocks whose scales it owns, and four words of codes take two multiplies in place of sixteen.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_shared
from muse_kernels.hopper.mma import mma
from muse_kernels.hopper.numbers import FP16_ONES, unpack_pairs
from muse_kernels.hopper.threads import Registers, asm_pure, lane_index, warp_reduce_sum, zero_registers
from muse_kernels.moe.formats.dispatch import load_scales, spread_word
from muse_kernels.moe.layout import WeightFormat, load_codes

# In BF16, codes without their scales are 2^126 too small, and INT4's are 2^133. Raising the activations keeps the
# products normal in FP32, for all activations from 2^-47, or from 2^-41, to 2^80. FP16 needs no raise, and has no room.
ACTIVATION_RAISE = gl.constexpr(2.0**48)
RAISE_PAIR = gl.constexpr(0x57805780)  # ACTIVATION_RAISE twice, as BF16


@gluon.jit
def unraised(value: gl.tensor, form: WeightFormat) -> gl.tensor:
    """Takes the raise out of a sum, or out of its factor."""
    return value * (1 / ACTIVATION_RAISE) if form.element == "bf16" else value


@gluon.jit
def has_activations() -> gl.tensor:
    return lane_index() >> 3 == lane_index() & 3


@gluon.jit
def _multiplied(words: Registers, pair: gl.tensor, form: WeightFormat) -> Registers:
    return [asm_pure("mul." + form.element + "x2 $0, $1, $2;", ",r,r", (word, pair)) for word in words]


@gluon.jit
def raised(words: Registers, form: WeightFormat) -> Registers:
    return _multiplied(words, RAISE_PAIR, form) if form.element == "bf16" else words


@gluon.jit
def load_route(row: gl.tensor, form: WeightFormat) -> Registers:
    """Loads this lane's B operands from a unit's activations in shared memory. Most lanes multiply theirs by zero."""
    block = row + (lane_index() & 7) * 32
    words = load_shared(block, 4) + load_shared(block + 16, 4)
    return _multiplied(words, gl.where(has_activations(), RAISE_PAIR if form.element == "bf16" else FP16_ONES, 0), form)


@gluon.jit
def add_unit(sums: Registers, unit: gl.tensor, b: Registers, bases: Registers, form: WeightFormat) -> Registers:
    """Adds a unit's product to `sums`, which are this lane's quad, summed over its own scale blocks only."""
    scales = load_scales(unit, bases, form)
    blocks = [zero_registers(4) for _ in indices(4)]
    codes = [load_codes(unit, quarter) for quarter in indices(4)]
    for word in gl.static_range(4):
        blocks = [
            mma(blocks[q], spread_word(codes[q][word], scales[q], form), b[2 * word], b[2 * word + 1], form.element)
            for q in indices(4)
        ]
    for half in gl.static_range(2):
        row_scales = unpack_pairs((scales[2 * half][0], scales[2 * half + 1][0]), form.element)
        sums = [
            gl.fma(blocks[2 * half + row // 2][row % 2 * 2 + half], row_scales[row], sums[row]) for row in indices(4)
        ]
    return sums


@gluon.jit
def as_first_column(sums: Registers, form: WeightFormat) -> Registers:
    """Turns `add_unit`'s sums into both strips' MMA accumulators, with the route in their first column."""
    rows = [unraised(warp_reduce_sum(lane_sum, 2), form) for lane_sum in sums]
    zero = gl.to_tensor(0.0)
    return [(rows[2 * strip], zero, rows[2 * strip + 1], zero) for strip in indices(2)]
