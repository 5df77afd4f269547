"""One token times a unit, with the scales applied to the sums and not to the weights.

A token needs only one of an MMA's eight columns, so the others keep the scale blocks apart. Column 2t + half has the
activations of block t of that half of the unit, and zeros for the other blocks. Lane 4g + t then gets the sums of
exactly the blocks whose scales it owns, and four words of codes take two multiplies in place of sixteen.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_global
from muse_kernels.hopper.mma import mma
from muse_kernels.hopper.numbers import unpack_bf16
from muse_kernels.hopper.threads import Registers, asm_pure, ballot, lane_index, zero_registers
from muse_kernels.moe.one_token.plan import OneTokenPlan
from muse_kernels.moe.stream.layout import UNIT_K, load_codes, load_scales, spread_word

# Codes without their scales are 2^126 too small. Raising the activations keeps the products normal in FP32, for all
# activations from 2^-47 to 2^80.
ACTIVATION_RAISE = gl.constexpr(2.0**48)
RAISE_ACTIVATIONS = gl.constexpr("{ .reg .b32 up; mov.b32 up, 0x57805780; mul.bf16x2 $0, $1, up; }")


@gluon.jit
def _has_activations() -> gl.tensor:
    return lane_index() >> 3 == lane_index() & 3


@gluon.jit
def load_activations(row: gl.tensor, unit: gl.tensor, guard: gl.tensor, b: Registers) -> Registers:
    """This lane's B operands for a unit: a scale block's eight words of the row. Most lanes keep the zeros in `b`."""
    own, guard = row + (unit * (UNIT_K // 2) + (lane_index() & 7) * 8), guard & _has_activations()
    halves = [[b[4 * half + i] for i in indices(4)] for half in indices(2)]
    first, second = [load_global(own + 4 * half, guard, halves[half], "ld.relaxed.gpu.global") for half in indices(2)]
    return first + second


@gluon.jit
def are_posted(words: Registers) -> gl.tensor:
    least = words[0].to(gl.uint32)
    for i in gl.static_range(1, len(words)):
        least = gl.minimum(least, words[i].to(gl.uint32))
    return ballot((least == 0) & _has_activations()) == 0


@gluon.jit
def raised(words: Registers) -> Registers:
    return [asm_pure(RAISE_ACTIVATIONS, ",r", (word,)) for word in words]


@gluon.jit
def add_unit(sums: Registers, unit: gl.tensor, b: Registers, bases: Registers, plan: OneTokenPlan) -> Registers:
    """`sums` are this lane's quad, over its own scale blocks."""
    scales, blocks = load_scales(unit, bases, plan.scale_bytes), [zero_registers(4) for _ in indices(4)]
    codes = [load_codes(unit, quarter) for quarter in indices(4)]
    for word in gl.static_range(4):
        blocks = [mma(blocks[q], spread_word(codes[q][word]), b[2 * word], b[2 * word + 1], "bf16") for q in indices(4)]
    for half in gl.static_range(2):
        own = unpack_bf16((scales[2 * half], scales[2 * half + 1]))
        sums = [gl.fma(blocks[2 * half + row // 2][row % 2 * 2 + half], own[row], sums[row]) for row in indices(4)]
    return sums
