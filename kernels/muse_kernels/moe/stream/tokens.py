"""The last step: a token's post-norm and weighted sum, with its row shared out eight channels to a thread."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import collect_words, load_global, shared_base, store_global
from muse_kernels.hopper.numbers import pack_bf16, sum_of_squares, unpack_bf16
from muse_kernels.hopper.reductions import cta_reduce_sum
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    as_word,
    ballot,
    bfind,
    lane_index,
    shuffle,
    thread_index,
    zero_registers,
)
from muse_kernels.moe.problem import POST_NORM_EPSILON
from muse_kernels.moe.stream.plan import TOP_K, StreamBuffers, StreamPlan
from muse_kernels.moe.stream.schedule import Schedule, rank_in_expert


@gluon.jit
def _without_repeats(expert: gl.tensor, weight: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """An expert that a token names twice has only one row of results, so its first slot takes all its weight."""
    total, is_first = 0.0, True
    for slot in gl.static_range(TOP_K):
        is_same = shuffle(expert, slot) == expert
        total += gl.where(is_same, as_float(shuffle(weight, slot)), 0.0)
        is_first &= ~is_same | (lane_index() <= slot)
    return gl.where(is_first, expert, -1), as_word(total)


@gluon.jit
def finish_token(token: gl.tensor, schedule: Schedule, buffers: StreamBuffers, plan: StreamPlan) -> None:
    """The post-norm and the weighted sum, always from the token's last slot to its first."""
    channel = thread_index() * 8
    has_channels = channel < plan.hidden
    expert = load_global(buffers.routes.ids + token * TOP_K + lane_index(), lane_index() < TOP_K, (-1,))[0]
    weight = load_global(buffers.routes.weights + token * TOP_K + lane_index(), lane_index() < TOP_K, (0,))[0]
    gains = load_global(buffers.gain + channel, has_channels, (0, 0, 0, 0))
    gains += load_global(buffers.gain + channel + 4, has_channels, (0, 0, 0, 0))
    expert, weight = _without_repeats(expert, weight)
    route = shuffle(schedule.first_route, expert & 31) + rank_in_expert(token, expert & 31, plan)
    waiting, total = ballot((expert >= 0) & (expert < plan.experts)), zero_registers(8)
    while waiting != 0:
        lanes: Registers = ()
        for _ in gl.static_range(plan.finish_routes):
            lane = bfind(waiting)
            lanes += (lane,)
            waiting &= ~(1 << (lane & 31))
        slots = [buffers.y + shuffle(route, lane) * (plan.hidden // 2) + channel // 2 for lane in lanes]
        wanted = [(lane >= 0) & has_channels for lane in lanes]
        rows = [unpack_bf16(words) for words in collect_words(slots, wanted, [4 for _ in lanes])]
        factors = [as_float(shuffle(weight, lane)) for lane in lanes]
        if plan.norm_width:
            rows = [[row[c] * as_float(gains[c]) for c in indices(8)] for row in rows]
            squares = cta_reduce_sum([sum_of_squares(row) for row in rows], shared_base() + plan.warp_sums)
            norms = [gl.rsqrt(square * (1 / plan.norm_width) + POST_NORM_EPSILON) for square in squares]
            factors = [factors[i] * norms[i] for i in indices(plan.finish_routes)]
        for i in gl.static_range(plan.finish_routes):
            total = [total[c] + factors[i] * rows[i][c] for c in indices(8)]
    words = [pack_bf16(total[2 * pair], total[2 * pair + 1]) for pair in indices(4)]
    store_global(buffers.out + token * plan.hidden + channel, words, has_channels)
