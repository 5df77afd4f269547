"""A warp attends to sixteen keys of both KV heads.

Keys and channels are the rows of the products, and a KV head's eight queries their columns.
So lane 4g + t keeps the softmax of queries 2t and 2t + 1.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.decode.plan import STAGE_VALUES
from muse_kernels.attention.running import Attended
from muse_kernels.attention.splits import KV_HEADS
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import ldmatrix
from muse_kernels.hopper.mma import mma, movmatrix
from muse_kernels.hopper.numbers import FP16_ONES, e4m3_to_fp16, fast_exp2, pack_fp16, prmt
from muse_kernels.hopper.threads import Registers, lane_index, shuffle_xor, zero_registers
from muse_kernels.hopper.wgmma import swizzle_128b


class StepOperands(NamedTuple):
    """For each KV head and every 16 channels, an E4M3 word of the first eight keys and one of the others."""

    k: Registers
    v: Registers


@gluon.jit
def _head_operands(tile: gl.tensor, KV_HEAD: gl.constexpr, TRANSPOSED: gl.constexpr) -> Registers:
    rows = [swizzle_128b(lane_index() & 15, 4 * KV_HEAD + 2 * half + (lane_index() >> 4)) for half in indices(2)]
    words = ldmatrix(tile + rows[0], TRANSPOSED) + ldmatrix(tile + rows[1], TRANSPOSED)
    return [(words[2 * j], words[2 * j + 1]) for j in indices(4)]


@gluon.jit
def load_step(stage: gl.tensor) -> StepOperands:
    keys = [_head_operands(stage, kv_head, False) for kv_head in indices(KV_HEADS)]
    return StepOperands(keys, [_head_operands(stage + STAGE_VALUES, kv_head, True) for kv_head in indices(KV_HEADS)])


@gluon.jit
def _step_scores(keys: Registers, queries: Registers, count: gl.tensor, scale: gl.tensor) -> Registers:
    products = zero_registers(4)
    for j in gl.static_range(4):
        a = e4m3_to_fp16(keys[j])
        products = mma(products, (a[0], a[2], a[1], a[3]), queries[2 * j], queries[2 * j + 1], "f16")
    return [gl.where((lane_index() >> 2) + i // 2 * 8 < count, products[i] * scale, -float("inf")) for i in indices(4)]


@gluon.jit
def _with_step(state: Attended, row_max: Registers, scores: Registers, values: Registers) -> Attended:
    weights = [fast_exp2(scores[i] - row_max[i % 2]) for i in indices(4)]
    b0 = movmatrix(pack_fp16(weights[0], weights[1]))
    b1 = movmatrix(pack_fp16(weights[2], weights[3]))
    decay = [fast_exp2(state.row_max[i] - row_max[i]) for i in indices(2)]
    # A transposed word has two channels of one key and then of the next, and an operand has two keys of one channel.
    a = [e4m3_to_fp16([prmt(word, 0, 0x3120) for word in words]) for words in values]
    a += ([gl.to_tensor(FP16_ONES) for _ in indices(4)],)
    acc = [[sums[i] * decay[i % 2] for i in indices(4)] for sums in state.acc]
    return Attended(row_max, [mma(acc[j], a[j], b0, b1, "f16") for j in indices(5)])


@gluon.jit
def attend_to_step(
    states: Registers, step: StepOperands, queries: Registers, count: gl.tensor, scale: gl.tensor
) -> Registers:
    """Adds a step's keys and values to both KV heads' states. Only its first `count` keys are seen."""
    scores = [_step_scores(step.k[h], queries[h], count, scale) for h in indices(KV_HEADS)]
    best = [gl.maximum(scores[i // 2][i % 2], scores[i // 2][2 + i % 2]) for i in indices(2 * KV_HEADS)]
    for bit in gl.static_range(2, 5):  # all four together, as shuffles are slow
        best = [gl.maximum(score, shuffle_xor(score, 1 << bit)) for score in best]
    row_max = [[gl.maximum(states[h].row_max[i], best[2 * h + i]) for i in indices(2)] for h in indices(KV_HEADS)]
    return [_with_step(states[h], row_max[h], scores[h], step.v[h]) for h in indices(KV_HEADS)]
