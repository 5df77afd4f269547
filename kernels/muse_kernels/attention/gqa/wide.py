"""A block of 64 queries, as drafts make: each warpgroup attends to 64 keys at a step, with wgmma.

The queries are the rows of both products. So lane 4g + t of warp w keeps the softmax of rows 16w + g and 16w + g + 8,
and has columns 2t and 2t + 1 of every eight keys or channels.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.gqa.loads import (
    Stage,
    first_own_key,
    next_entry,
    place_for_wgmma,
    place_in_stage,
    team_memory,
    team_of,
)
from muse_kernels.attention.gqa.new_tokens import draft_and_head
from muse_kernels.attention.gqa.plan import (
    TEAM_BARRIERS,
    WARP_KEYS,
    WIDE_BLOCK_BYTES,
    WIDE_ROWS,
    Block,
    GqaPlan,
    Request,
)
from muse_kernels.attention.gqa.scores import is_seen, masked, score_of
from muse_kernels.attention.gqa.sums import stored_row
from muse_kernels.attention.problem import NO_SCORE
from muse_kernels.hopper.barriers import fence_proxy_async
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_shared, shared_base, store_shared
from muse_kernels.hopper.numbers import e4m3_to_fp16, fast_exp2, pack_pair
from muse_kernels.hopper.threads import (
    Registers,
    as_word,
    lane_index,
    shuffle_xor,
    sync_warp,
    sync_warpgroup,
    warp_reduce_sum,
    zero_registers,
)
from muse_kernels.hopper.wgmma import wgmma_shared_async, wgmma_square, wgmma_wait

LANE_VALUES = gl.constexpr(32)  # of a 64 x 64 accumulator


class WideSums(NamedTuple):
    """Of this lane's two rows."""

    row_max: Registers
    weight: Registers  # over this lane's own keys
    acc: Registers  # an accumulator for every 64 channels


@gluon.jit
def start_wide(plan: GqaPlan) -> WideSums:
    acc = [zero_registers(LANE_VALUES) for _ in indices(plan.head_dim // 64)]
    return WideSums([gl.to_tensor(NO_SCORE) for _ in indices(2)], zero_registers(2), acc)


@gluon.jit
def _wide_row(warp: gl.tensor, ROW_HALF: gl.constexpr) -> gl.tensor:
    return (warp & 3) * 16 + 8 * ROW_HALF + (lane_index() >> 2)


@gluon.jit
def _widen_own_keys(stage: gl.tensor, widened: gl.tensor, warp: gl.tensor, plan: GqaPlan) -> None:
    """Widens the E4M3 keys and values that this warp copied to FP16. Eight lanes take one vector of eight keys."""
    key = first_own_key(warp, plan) + (lane_index() & WARP_KEYS - 1)
    vectors = [2 * i + (lane_index() >> 4) for i in indices(plan.head_bytes // 32)]
    for is_value in gl.static_range(2):
        source, target = stage + is_value * (plan.stage_bytes // 2), widened + is_value * plan.stage_bytes
        loaded = [load_shared(source + place_in_stage(key, vector, plan), 4) for vector in vectors]
        for i in gl.static_range(len(vectors)):
            for half in gl.static_range(2):
                words = e4m3_to_fp16((loaded[i][2 * half], loaded[i][2 * half + 1]))
                store_shared(target + place_for_wgmma(key, 2 * vectors[i] + half), words, True)


@gluon.jit
def _wide_scores(
    keys: gl.tensor, first: gl.tensor, scale: gl.tensor, warp: gl.tensor, request: Request, block: Block, plan: GqaPlan
) -> Registers:
    products = zero_registers(LANE_VALUES)
    for offset in gl.static_range(0, plan.head_dim // 64 * WIDE_BLOCK_BYTES, WIDE_BLOCK_BYTES):
        products = wgmma_shared_async(products, shared_base() + offset, keys + offset, plan.mma_element)
    scores, age = [score_of(product, scale, plan) for product in wgmma_wait(products, 0)], request.length - first
    if not (is_seen(age - (WIDE_ROWS - 1), plan) & is_seen(age + (plan.q_len - 1), plan)):
        age -= 2 * (lane_index() & 3)
        ages = [age + draft_and_head(_wide_row(warp, half), request, block, plan)[0] for half in indices(2)]
        scores = [masked(scores[i], ages[i // 2 % 2] - (i // 4 * 8 + i % 2), plan) for i in indices(LANE_VALUES)]
    return scores


@gluon.jit
def _row_maximum(scores: Registers, ROW_HALF: gl.constexpr, best: gl.tensor) -> gl.tensor:
    for first in gl.static_range(2 * ROW_HALF, LANE_VALUES, 4):
        best = gl.maximum(best, gl.maximum(scores[first], scores[first + 1]))
    for bit in gl.static_range(2):
        best = gl.maximum(best, shuffle_xor(best, 1 << bit))
    return best


@gluon.jit
def _row_weight(weights: Registers, ROW_HALF: gl.constexpr, total: gl.tensor) -> gl.tensor:
    for first in gl.static_range(2 * ROW_HALF, LANE_VALUES, 4):
        total += weights[first] + weights[first + 1]
    return total


@gluon.jit
def _with_values(sums: WideSums, scores: Registers, values: gl.tensor, plan: GqaPlan) -> WideSums:
    """Two neighbours of the scores' accumulator are just what a register of the next product's A operand holds."""
    row_max = [_row_maximum(scores, half, sums.row_max[half]) for half in indices(2)]
    decays = [fast_exp2(sums.row_max[half] - row_max[half]) for half in indices(2)]
    weights = [fast_exp2(scores[i] - row_max[i // 2 % 2]) for i in indices(LANE_VALUES)]
    weight = [_row_weight(weights, half, sums.weight[half] * decays[half]) for half in indices(2)]
    a = [pack_pair(weights[2 * i], weights[2 * i + 1], plan.mma_element) for i in indices(LANE_VALUES // 2)]
    decayed = [[acc[i] * decays[i // 2 % 2] for i in indices(LANE_VALUES)] for acc in sums.acc]
    acc = [
        wgmma_square(decayed[j], a, values + j * WIDE_BLOCK_BYTES, plan.mma_element, False)
        for j in indices(len(decayed))
    ]
    return WideSums(row_max, weight, [wgmma_wait(channels, 0) for channels in acc])


@gluon.jit
def wide_step(
    sums: WideSums,
    stage: Stage,
    first: gl.tensor,
    scale: gl.tensor,
    warp: gl.tensor,
    request: Request,
    block: Block,
    plan: GqaPlan,
) -> tuple[WideSums, gl.tensor]:
    """Attends to the keys from position `first` on, and frees their stage. Also gives its next step's entry."""
    sync_warp()
    keys, entry = stage.keys, next_entry(stage)
    if plan.is_fp8:
        keys = team_memory(team_of(warp, plan), plan) + plan.stages * plan.stage_bytes
        _widen_own_keys(stage.keys, keys, warp, plan)
    fence_proxy_async()
    sync_warpgroup(TEAM_BARRIERS, warp)
    scores = _wide_scores(keys, first, scale, warp, request, block, plan)
    sums = _with_values(sums, scores, keys + plan.head_dim // 64 * WIDE_BLOCK_BYTES, plan)
    sync_warpgroup(TEAM_BARRIERS, warp)
    return sums, entry


@gluon.jit
def store_wide(sums: WideSums, warp: gl.tensor, plan: GqaPlan) -> None:
    for half in gl.static_range(2):
        row = stored_row(team_of(warp, plan), _wide_row(warp, half), plan)
        for eight in gl.static_range(plan.head_dim // 8):
            pair = [as_word(sums.acc[eight // 8][eight % 8 * 4 + 2 * half + i]) for i in indices(2)]
            store_shared(row + 32 * eight + 8 * (lane_index() & 3), pair, True)
        ends = as_word(sums.row_max[half]), as_word(warp_reduce_sum(sums.weight[half], 2))
        store_shared(row + 4 * plan.head_dim, ends, lane_index() & 3 == 0)
