"""From a lane's sums to its results, in the streaming kernel and in the grouped GEMM.

A lane has four rows of an N tile, a quad: two adjacent channels' gate and up, or else four adjacent channels.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_global
from muse_kernels.hopper.numbers import fast_sigmoid, pack_pair
from muse_kernels.hopper.threads import Registers, as_float, lane_index, pinned
from muse_kernels.moe.activation import gated, squared_relu
from muse_kernels.moe.layout import TILE_N, StreamMatrices
from muse_kernels.moe.problem import Activation, rows_per_channel


@gluon.jit
def quad_and_column(n_tile: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Returns this lane's quad in the matrix, and the first of its two routes in a group.

    The lane is pinned, or the assembler would work out every height's offsets at the kernel's start, and spill them.
    """
    lane = pinned(lane_index())
    return n_tile * (TILE_N // 4) + (lane >> 2), (lane & 3) * 2


@gluon.jit
def load_row_terms(
    expert: gl.tensor,
    is_down: gl.tensor,
    quad: gl.tensor,
    gate_up: StreamMatrices,
    down: StreamMatrices,
    HIDDEN: gl.constexpr,
    UP_ROWS: gl.constexpr,
) -> Registers:
    """Loads the factor and the bias of each of the quad's rows. The result is empty if the experts have none."""
    terms: Registers = ()
    if down.row_terms is not None:
        row = expert * gl.where(is_down, HIDDEN, UP_ROWS) + 4 * quad
        first = gl.where(is_down, down.row_terms, gate_up.row_terms) + 2 * row
        terms = load_global(first, True, (0,) * 4) + load_global(first + 4, True, (0,) * 4)
    return terms


@gluon.jit
def scaled_rows(sums: Registers, factor: gl.tensor, terms: Registers) -> Registers:
    rows = [value * factor for value in sums]
    if len(terms) > 0:
        rows = [rows[row] * as_float(terms[2 * row]) + as_float(terms[2 * row + 1]) for row in indices(len(rows))]
    return rows


@gluon.jit
def quad_of(acc: Registers, GROUP: gl.constexpr, ODD: gl.constexpr, factor: gl.tensor, terms: Registers) -> Registers:
    """Returns the quad's four scaled rows, for the even or the odd one of this lane's two routes in that group."""
    return scaled_rows([acc[2 * GROUP + row // 2][row % 2 * 2 + ODD] for row in indices(4)], factor, terms)


@gluon.jit
def activated(rows: Registers, activation: Activation) -> Registers:
    """Applies the activation to rows of the first matrix, and returns the channels that they make."""
    if rows_per_channel(activation.kind) == 1:
        channels = [squared_relu(row) for row in rows]
    else:
        channels = [gated(rows[2 * i], rows[2 * i + 1], activation, fast_sigmoid) for i in indices(len(rows) // 2)]
    return channels


@gluon.jit
def activated_words(rows: Registers, activation: Activation, ELEMENT: gl.constexpr) -> Registers:
    """Applies the activation to a quad, and packs the result in one or two pairs."""
    channels = activated(rows, activation)
    return [pack_pair(channels[2 * i], channels[2 * i + 1], ELEMENT) for i in indices(len(channels) // 2)]
