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
from muse_kernels.hopper.numbers import unpack_bf16
from muse_kernels.hopper.threads import Registers, asm_pure, lane_index, warp_reduce_sum, zero_registers
from muse_kernels.moe.layout import load_codes, load_scales, spread_word

# Codes without their scales are 2^126 too small. Raising the activations keeps the products normal in FP32, for all
# activations from 2^-47 to 2^80.
ACTIVATION_RAISE = gl.constexpr(2.0**48)
RAISE_PAIR = gl.constexpr(0x57805780)  # ACTIVATION_RAISE twice, as BF16


@gluon.jit
def has_activations() -> gl.tensor:
    return lane_index() >> 3 == lane_index() & 3


@gluon.jit
def raised(words: Registers, pair: gl.tensor = RAISE_PAIR) -> Registers:
    return [asm_pure("mul.bf16x2 $0, $1, $2;", ",r,r", (word, pair)) for word in words]


@gluon.jit
def load_route(row: gl.tensor) -> Registers:
    """Loads this lane's B operands from a unit's activations in shared memory. Most lanes multiply theirs by zero."""
    block = row + (lane_index() & 7) * 32
    return raised(load_shared(block, 4) + load_shared(block + 16, 4), gl.where(has_activations(), RAISE_PAIR, 0))


@gluon.jit
def add_unit(sums: Registers, unit: gl.tensor, b: Registers, bases: Registers, SCALE_BYTES: gl.constexpr) -> Registers:
    """Adds a unit's product to `sums`, which are this lane's quad, summed over its own scale blocks only."""
    scales = load_scales(unit, bases, SCALE_BYTES)
    blocks = [zero_registers(4) for _ in indices(4)]
    codes = [load_codes(unit, quarter) for quarter in indices(4)]
    for word in gl.static_range(4):
        blocks = [mma(blocks[q], spread_word(codes[q][word]), b[2 * word], b[2 * word + 1], "bf16") for q in indices(4)]
    for half in gl.static_range(2):
        row_scales = unpack_bf16((scales[2 * half], scales[2 * half + 1]))
        sums = [
            gl.fma(blocks[2 * half + row // 2][row % 2 * 2 + half], row_scales[row], sums[row]) for row in indices(4)
        ]
    return sums


@gluon.jit
def as_first_column(sums: Registers) -> Registers:
    """Turns `add_unit`'s sums into both strips' MMA accumulators, with the route in their first column."""
    rows = [warp_reduce_sum(lane_sum, 2) * (1 / ACTIVATION_RAISE) for lane_sum in sums]
    zero = gl.to_tensor(0.0)
    return [(rows[2 * strip], zero, rows[2 * strip + 1], zero) for strip in indices(2)]
