"""A tile's softmax weights. A thread has 16 keys of two rows, or of one where there is a single new token.

Any reference near a row's maximum gives the same softmax. So a tile is first weighed against
the reference that the row already has, and the maximum is taken only if a weight overflows.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.paged.plan import TILE_KEYS, PagedPlan, Run
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.numbers import add_fp16_pairs, pack_fp16, quick_exp2, unpack_fp16
from muse_kernels.hopper.threads import Registers, across, as_float, ballot, effect, lane_index, thread_index

LARGEST_WEIGHT_LOG2 = gl.constexpr(6.0)  # at the maximum; FP16 then has room for weights far above it and far below


class Attended(NamedTuple):
    """For each of a thread's rows."""

    reference: Registers  # the score, in powers of two, that has weight 1
    total: Registers  # this thread's share of the weights' sum
    sums: Registers  # the weighted values of both rows, as wgmma lays them out


@gluon.jit
def row_scores(products: Registers, first: gl.tensor, run: Run, plan: PagedPlan) -> Registers:
    """Each row's 16 products, with minus infinity for the keys that it does not see."""
    rows = [[products[i // 2 * 4 + row * 2 + i % 2] for i in indices(16)] for row in indices(2)]
    if plan.q_len == 1:
        rows = [[rows[0][i] + rows[1][i] for i in indices(16)] for _ in indices(1)]
    is_edge = first + TILE_KEYS > run.length + 1
    if plan.window and plan.q_len > 1:
        is_edge |= first < run.length + plan.q_len - plan.window
    if is_edge:
        draft = 0 if plan.q_len == 1 else (thread_index() >> 5 & 3) * 2
        age = run.length + draft - first - (lane_index() & 3) * 2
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
def _row_maximum(scores: Registers) -> gl.tensor:
    # As effects, or the compiler would hoist them out of the branch that is there to skip them.
    scores = [as_float(effect("max.f32 $0, $1, $2;", ",f,f", (scores[i], scores[i + 8]))) for i in indices(8)]
    for _ in gl.static_range(3):
        scores = [gl.maximum(scores[2 * i], scores[2 * i + 1]) for i in indices(len(scores) // 2)]
    best = gl.maximum(scores[0], across(scores[0], 1))
    return gl.maximum(best, across(best, 2))


@gluon.jit
def _row_total(weights: Registers) -> gl.tensor:
    for _ in gl.static_range(3):
        weights = [add_fp16_pairs(weights[2 * i], weights[2 * i + 1]) for i in indices(len(weights) // 2)]
    low, high = unpack_fp16(weights)
    return low + high


@gluon.jit
def rebased(attended: Attended, reference: Registers) -> Attended:
    ROWS: gl.constexpr = len(reference)
    decay = [quick_exp2(attended.reference[row] - reference[row]) for row in indices(ROWS)]
    sums = [attended.sums[i] * decay[i // 2 % 2] if i // 2 % 2 < ROWS else attended.sums[i] for i in indices(32)]
    return Attended(reference, [attended.total[row] * decay[row] for row in indices(ROWS)], sums)


@gluon.jit
def weigh(
    scores: Registers, scale: gl.tensor, attended: Attended, needs_maximum: gl.tensor
) -> tuple[Registers, Attended]:
    """The FP16 weights as an A operand, and the state with their sum added."""
    ROWS: gl.constexpr = len(scores)
    weights, totals = [[gl.to_tensor(0) for _ in indices(8)] for _ in scores], attended.total
    is_pending = True
    while is_pending:
        if needs_maximum:
            best = [_row_maximum(row) * scale - LARGEST_WEIGHT_LOG2 for row in scores]
            attended = rebased(attended, [gl.maximum(attended.reference[row], best[row]) for row in indices(ROWS)])
        powers = [
            [quick_exp2(gl.fma(score, scale, -attended.reference[row])) for score in scores[row]]
            for row in indices(ROWS)
        ]
        weights = [[pack_fp16(row[2 * i], row[2 * i + 1]) for i in indices(8)] for row in powers]
        totals = [_row_total(row) for row in weights]
        is_pending = (ballot(totals[0] + totals[ROWS - 1] == float("inf")) != 0) & ~needs_maximum
        needs_maximum = True
    operand = [weights[i % 2][i // 2] if i % 2 < ROWS else gl.to_tensor(0) for i in indices(16)]
    return operand, Attended(
        attended.reference, [attended.total[row] + totals[row] for row in indices(ROWS)], attended.sums
    )
