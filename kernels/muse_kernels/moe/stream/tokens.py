"""The last step: a token's post-norm and weighted sum, with its row shared out eight channels to a thread."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import collect_words, load_floats, load_global, shared_base, store_global
from muse_kernels.hopper.numbers import pack_bf16, sum_of_squares, unpack_bf16
from muse_kernels.hopper.reductions import cta_reduce_sum
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    ballot,
    bfind,
    lane_index,
    shuffle,
    thread_index,
    warp_reduce_sum,
    zero_registers,
)
from muse_kernels.moe.problem import POST_NORM_EPSILON
from muse_kernels.moe.stream.masks import rank_in_expert
from muse_kernels.moe.stream.plan import TOP_K, StreamBuffers, StreamPlan
from muse_kernels.moe.stream.schedule import Schedule


@gluon.jit
def route_weight(expert: gl.tensor, ids: gl.tensor, weights: gl.tensor) -> gl.tensor:
    """Every eight lanes have a token's slots. An expert that it names twice has one row, which takes both weights."""
    gl.static_assert(TOP_K == 1 << 3)
    return warp_reduce_sum(gl.where((ids == expert) & (expert >= 0), as_float(weights), 0.0), 3)


@gluon.jit
def add_routes(
    total: Registers,
    rows: Registers,
    factors: Registers,
    gains: Registers,
    scratch: gl.tensor,
    NORM_WIDTH: gl.constexpr,
) -> Registers:
    """Adds these experts' outputs, each after its post-norm and times its factor."""
    rows = [unpack_bf16(words) for words in rows]
    if NORM_WIDTH:
        rows = [[row[c] * gains[c] for c in indices(8)] for row in rows]
        squares = cta_reduce_sum([sum_of_squares(row) for row in rows], scratch)
        norms = [gl.rsqrt(square * (1 / NORM_WIDTH) + POST_NORM_EPSILON) for square in squares]
        factors = [factors[i] * norms[i] for i in indices(len(rows))]
    for i in gl.static_range(len(rows)):
        total = [total[c] + factors[i] * rows[i][c] for c in indices(8)]
    return total


@gluon.jit
def finish_token(token: gl.tensor, schedule: Schedule, buffers: StreamBuffers, plan: StreamPlan) -> None:
    """The post-norm and the weighted sum, always from the token's first expert to its last."""
    channel, slot = thread_index() * 8, token * TOP_K + (lane_index() & TOP_K - 1)
    has_channels = channel < plan.hidden
    ids = load_global(buffers.routes.ids + slot, True, (0,))[0]
    weights = load_global(buffers.routes.weights + slot, True, (0,))[0]
    gains = load_floats(buffers.gain + gl.where(has_channels, channel, 0), 8)
    rank = rank_in_expert(token, plan)
    waiting, total = ballot(rank >= 0), zero_registers(8)
    while waiting != 0:
        experts: Registers = ()
        for _ in gl.static_range(plan.finish_routes):
            experts += (bfind(waiting & -waiting),)
            waiting &= waiting - 1
        routes = [shuffle(schedule.first_route + rank, expert) for expert in experts]
        slots = [buffers.y + route * (plan.hidden // 2) + channel // 2 for route in routes]
        rows = collect_words(slots, [(expert >= 0) & has_channels for expert in experts], [4 for _ in experts])
        factors = [route_weight(expert, ids, weights) for expert in experts]
        total = add_routes(total, rows, factors, gains, shared_base() + plan.warp_sums, plan.norm_width)
    words = [pack_bf16(total[2 * pair], total[2 * pair + 1]) for pair in indices(4)]
    store_global(buffers.out + token * plan.hidden + channel, words, has_channels)
