"""A tile's softmax weights. A thread has 16 keys of two rows, or of one where there is a single new token.

Any reference near a row's maximum gives the same softmax. So a row keeps the reference of its
first tile, and the maximum is taken again only when a weight would overflow.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.paged.plan import TILE_KEYS, KVSplit, PagedPlan
from muse_kernels.attention.problem import NO_SCORE
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.numbers import add_fp16_pairs, fast_exp2, pack_fp16, unpack_fp16
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    as_word,
    asm_volatile,
    ballot,
    lane_index,
    shuffle_xor,
    thread_index,
)

# Weights are FP16, and eight of them are added in it. The maximum's has room far above it and far below.
MAXIMUM_WEIGHT_LOG2 = gl.constexpr(3.0)
LARGEST_WEIGHT_LOG2 = gl.constexpr(12.5)


class SoftmaxState(NamedTuple):
    """For each of a thread's rows."""

    reference: Registers  # the score, in powers of two, that has weight 1
    row_sum: Registers  # this thread's share of the weights' sum
    acc: Registers  # the weighted values of both rows, as wgmma lays them out


@gluon.jit
def row_scores(products: Registers, first: gl.tensor, split: KVSplit, plan: PagedPlan) -> Registers:
    """Each row's 16 products, with minus infinity for the keys that it does not see."""
    rows = [[products[i // 2 * 4 + row * 2 + i % 2] for i in indices(16)] for row in indices(2)]
    if plan.q_len == 1:
        rows = [[rows[0][i] + rows[1][i] for i in indices(16)] for _ in indices(1)]
    is_edge = first + TILE_KEYS > split.length + 1
    if plan.window and plan.q_len > 1:
        is_edge |= first < split.length + plan.q_len - plan.window
    if is_edge:
        draft = 0 if plan.q_len == 1 else (thread_index() >> 5 & 3) * 2
        age = split.length + draft - first - (lane_index() & 3) * 2
        OLDEST: gl.constexpr = plan.window if plan.window else 2**31
        rows = [
            [
                gl.where((age + row - (i // 2 * 8 + i % 2)).to(gl.uint32) < OLDEST, rows[row][i], -float("inf"))
                for i in indices(16)
            ]
            for row in indices(len(rows))
        ]
    return rows


@gluon.jit
def _row_max(scores: Registers) -> gl.tensor:
    # As effects, or the compiler would hoist them out of the branch that is there to skip them.
    scores = [as_float(asm_volatile("max.f32 $0, $1, $2;", ",f,f", (scores[i], scores[i + 8]))) for i in indices(8)]
    for _ in gl.static_range(3):
        scores = [gl.maximum(scores[2 * i], scores[2 * i + 1]) for i in indices(len(scores) // 2)]
    best = gl.maximum(scores[0], shuffle_xor(scores[0], 1))
    return gl.maximum(best, shuffle_xor(best, 2))


@gluon.jit
def _row_sum(weights: Registers) -> gl.tensor:
    for _ in gl.static_range(3):
        weights = [add_fp16_pairs(weights[2 * i], weights[2 * i + 1]) for i in indices(len(weights) // 2)]
    low, high = unpack_fp16(weights)
    return low + high


@gluon.jit
def rescale(state: SoftmaxState, reference: Registers) -> SoftmaxState:
    ROWS: gl.constexpr = len(reference)
    decay = [fast_exp2(state.reference[row] - reference[row]) for row in indices(ROWS)]
    acc = [state.acc[i] * decay[i // 2 % 2] if i // 2 % 2 < ROWS else state.acc[i] for i in indices(32)]
    return SoftmaxState(reference, [state.row_sum[row] * decay[row] for row in indices(ROWS)], acc)


@gluon.jit
def would_overflow(exponents: Registers) -> gl.tensor:
    """Against a positive bound floats compare like integers, of which one instruction takes three."""
    words = [as_word(exponents[i // 16][i % 16]) for i in indices(16 * len(exponents))]
    chains = [words[i] for i in indices(4)]
    for i in gl.static_range(4, len(words), 4):
        chains = [gl.maximum(chains[j], words[i + j]) for j in indices(4)]
    largest = gl.maximum(gl.maximum(chains[0], chains[1]), gl.maximum(chains[2], chains[3]))
    return ballot(as_float(largest) > LARGEST_WEIGHT_LOG2) != 0


@gluon.jit
def exponents_of(
    scores: Registers, scale: gl.tensor, state: SoftmaxState, is_first: gl.tensor
) -> tuple[Registers, SoftmaxState]:
    """The weights' logarithms, and the state with a reference."""
    ROWS: gl.constexpr = len(scores)
    if is_first:  # a row that sees no key here sees none later
        reference = [gl.maximum(_row_max(row) * scale - MAXIMUM_WEIGHT_LOG2, NO_SCORE) for row in scores]
        state = SoftmaxState(reference, state.row_sum, state.acc)
    exponents = [[gl.fma(score, scale, -state.reference[row]) for score in scores[row]] for row in indices(ROWS)]
    return exponents, state


@gluon.jit
def raise_reference(exponents: Registers, state: SoftmaxState) -> tuple[Registers, SoftmaxState]:
    """Against a reference that is raised to the rows' maxima."""
    ROWS: gl.constexpr = len(exponents)
    rises = [gl.maximum(_row_max(row) - MAXIMUM_WEIGHT_LOG2, 0.0) for row in exponents]
    state = rescale(state, [state.reference[row] + rises[row] for row in indices(ROWS)])
    return [[exponent - rises[row] for exponent in exponents[row]] for row in indices(ROWS)], state


@gluon.jit
def softmax_weights(exponents: Registers, state: SoftmaxState) -> tuple[Registers, SoftmaxState]:
    """The FP16 weights as an A operand, and the state with their sum added."""
    ROWS: gl.constexpr = len(exponents)
    weights = [[pack_fp16(fast_exp2(row[2 * i]), fast_exp2(row[2 * i + 1])) for i in indices(8)] for row in exponents]
    totals = [state.row_sum[row] + _row_sum(weights[row]) for row in indices(ROWS)]
    operand = [weights[i % 2][i // 2] if i % 2 < ROWS else gl.to_tensor(0) for i in indices(16)]
    return operand, SoftmaxState(state.reference, totals, state.acc)
