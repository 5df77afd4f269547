"""The last step: a token's post-norm and weighted sum, with its row shared out in vectors of eight channels."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.mailbox import collect_words
from muse_kernels.hopper.memory import load_floats, shared_base, store_global
from muse_kernels.hopper.numbers import pack_pair, sum_of_squares, unpack_pairs
from muse_kernels.hopper.reductions import cta_reduce_sum
from muse_kernels.hopper.threads import (
    Registers,
    ballot,
    bfind,
    shuffle,
    thread_index,
    zero_registers,
)
from muse_kernels.moe.problem import POST_NORM_EPSILON
from muse_kernels.moe.stream.plan import CONSUMER_THREADS, StreamBuffers, StreamPlan
from muse_kernels.moe.stream.routes import expert_of_lane, load_slots, route_weight, token_routes
from muse_kernels.moe.stream.schedule import Schedule


class ThreadVectors(NamedTuple):
    """The vectors of a row that one thread works on. Each has eight channels."""

    channels: Registers  # the first channel of each vector
    exists: Registers


@gluon.jit
def add_routes(
    total: Registers,
    rows: Registers,
    factors: Registers,
    gains: Registers,
    scratch: gl.tensor,
    NORM_WIDTH: gl.constexpr,
    ELEMENT: gl.constexpr,
    TOKENS: gl.constexpr = 1,
) -> Registers:
    """Adds these experts' outputs, each after its post-norm and times its factor. The CTA finishes `TOKENS` at once."""
    rows = [unpack_pairs(words, ELEMENT) for words in rows]
    if NORM_WIDTH:
        rows = [[row[c] * gains[c] for c in indices(len(total))] for row in rows]
        squares = cta_reduce_sum([sum_of_squares(row) for row in rows], scratch, TOKENS)
        norms = [gl.rsqrt(square * (1 / NORM_WIDTH) + POST_NORM_EPSILON) for square in squares]
        factors = [factors[i] * norms[i] for i in indices(len(rows))]
    for i in gl.static_range(len(rows)):
        total = [total[c] + factors[i] * rows[i][c] for c in indices(len(total))]
    return total


@gluon.jit
def thread_vectors(THREADS: gl.constexpr, HIDDEN: gl.constexpr) -> ThreadVectors:
    VECTORS: gl.constexpr = (HIDDEN // 8 + THREADS - 1) // THREADS
    channels = [((thread_index() & THREADS - 1) + vector * THREADS) * 8 for vector in indices(VECTORS)]
    return ThreadVectors(channels, [True if HIDDEN % (8 * THREADS) == 0 else channel < HIDDEN for channel in channels])


@gluon.jit
def load_gains(gain: gl.tensor, vectors: ThreadVectors, NORM_WIDTH: gl.constexpr) -> Registers:
    """Loads the post-norm's gains for this thread's vectors. The result is empty for experts with no post-norm."""
    channels, exists = vectors
    VECTORS: gl.constexpr = len(channels) if NORM_WIDTH else 0
    gains = [load_floats(gain + gl.where(exists[v], channels[v], 0), 8) for v in indices(VECTORS)]
    return [gains[c // 8][c % 8] for c in indices(8 * VECTORS)]


@gluon.jit
def collect_rows(rows: Registers, wanted: Registers, vectors: ThreadVectors) -> Registers:
    """Waits for the words of this thread's vectors in each of these rows of a mailbox."""
    VECTORS: gl.constexpr = len(vectors.channels)
    LOADS: gl.constexpr = len(rows) * VECTORS
    slots = [rows[i // VECTORS] + vectors.channels[i % VECTORS] // 2 for i in indices(LOADS)]
    guards = [wanted[i // VECTORS] & vectors.exists[i % VECTORS] for i in indices(LOADS)]
    words = collect_words(slots, guards, [4 for _ in slots])
    return [[words[i * VECTORS + w // 4][w % 4] for w in indices(4 * VECTORS)] for i in indices(len(rows))]


@gluon.jit
def store_token(out: gl.tensor, total: Registers, vectors: ThreadVectors, ELEMENT: gl.constexpr) -> None:
    for v in gl.static_range(len(vectors.channels)):
        words = [pack_pair(total[8 * v + 2 * pair], total[8 * v + 2 * pair + 1], ELEMENT) for pair in indices(4)]
        store_global(out + vectors.channels[v], words, vectors.exists[v])


@gluon.jit
def finish_token(token: gl.tensor, schedule: Schedule, buffers: StreamBuffers, plan: StreamPlan) -> None:
    """Applies the post-norm to the token's experts' outputs and stores their weighted sum, always in the same order."""
    vectors = thread_vectors(CONSUMER_THREADS // plan.finish_tokens, plan.hidden)
    ids = load_slots(buffers.routes.ids + token * plan.top_k, plan.top_k)
    weights = load_slots(buffers.routes.weights + token * plan.top_k, plan.top_k)
    gains = load_gains(buffers.gain, vectors, plan.norm_width)
    lane_route = token_routes(token, schedule, buffers, plan)
    waiting = ballot(lane_route.rank >= 0)
    total = zero_registers(8 * len(vectors.channels))
    while waiting != 0:
        lanes: Registers = ()
        for _ in gl.static_range(plan.finish_routes):
            lanes += (bfind(waiting & -waiting),)
            waiting &= waiting - 1
        routes = [shuffle(lane_route.first_route + lane_route.rank, lane) for lane in lanes]
        rows = [buffers.y + route * (plan.hidden // 2) for route in routes]
        outputs = collect_rows(rows, [lane >= 0 for lane in lanes], vectors)
        factors = [route_weight(expert_of_lane(lane, ids, plan.banks), ids, weights, plan.top_k) for lane in lanes]
        total = add_routes(
            total,
            outputs,
            factors,
            gains,
            shared_base() + plan.warp_sums,
            plan.norm_width,
            plan.form.element,
            plan.finish_tokens,
        )
    store_token(buffers.out + token * plan.hidden, total, vectors, plan.form.element)
