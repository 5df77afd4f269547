"""A warp's activations for a unit, from x or from the mailbox, as `stream.single_route` takes them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.mailbox import are_posted
from muse_kernels.hopper.memory import load_global
from muse_kernels.hopper.threads import Registers, lane_index
from muse_kernels.moe.layout import UNIT_K
from muse_kernels.moe.stream.single_route import has_activations


@gluon.jit
def own_channel(unit: gl.tensor) -> gl.tensor:
    """Returns the first channel of this lane's scale block in that unit."""
    return unit * UNIT_K + (lane_index() & 7) * 16


@gluon.jit
def load_activations(row: gl.tensor, unit: gl.tensor, guard: gl.tensor, b: Registers) -> Registers:
    """Loads this lane's B operands for a unit: one scale block's eight words of `row`. Most lanes keep `b`'s zeros."""
    block = row + (own_channel(unit) >> 1)
    guard = guard & has_activations()
    halves = [[b[4 * half + i] for i in indices(4)] for half in indices(2)]
    first, second = [load_global(block + 4 * half, guard, halves[half], "ld.relaxed.gpu.global") for half in indices(2)]
    return first + second


@gluon.jit
def are_activations_posted(words: Registers) -> gl.tensor:
    return are_posted(words, has_activations())
