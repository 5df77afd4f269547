"""A block of few queries: each warp attends to sixteen keys at a step, with no barrier.

Keys and channels are the rows of the products, and each eight of the block's queries their columns. So lane 4g + t
keeps the softmax of queries 2t and 2t + 1 of every eight. Scores are powers of two.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.gqa.loads import Stage, next_entry, place_in_stage
from muse_kernels.attention.gqa.new_tokens import draft_and_head, query_address
from muse_kernels.attention.gqa.plan import MMA_ROWS, Block, GqaPlan, Request
from muse_kernels.attention.gqa.scores import masked, score_of
from muse_kernels.attention.gqa.sums import stored_row
from muse_kernels.attention.running import Attended, nothing_attended
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import ldmatrix, store_shared
from muse_kernels.hopper.mma import mma, movmatrix
from muse_kernels.hopper.numbers import BF16_ONES, FP16_ONES, e4m3_to_fp16, fast_exp2, pack_pair, prmt
from muse_kernels.hopper.threads import Registers, as_word, lane_index, shuffle_xor, sync_warp, zero_registers


@gluon.jit
def start_narrow(plan: GqaPlan) -> Registers:
    return [nothing_attended(plan.head_dim) for _ in indices(plan.rows // MMA_ROWS)]


@gluon.jit
def _acc_query(N_TILE: gl.constexpr, COLUMN: gl.constexpr) -> gl.tensor:
    """Returns the block's row in one of this lane's two columns of an m16n8 accumulator."""
    return N_TILE * MMA_ROWS + 2 * (lane_index() & 3) + COLUMN


@gluon.jit
def _acc_channel(M_TILE: gl.constexpr, ROW_HALF: gl.constexpr, plan: GqaPlan) -> gl.tensor:
    """Returns the head's channel in one of this lane's two rows of an m16n8 accumulator."""
    row = 2 * (lane_index() >> 2) + ROW_HALF if plan.is_fp8 else (lane_index() >> 2) + 8 * ROW_HALF
    return 16 * M_TILE + row


@gluon.jit
def _query_operands(EIGHT: gl.constexpr, THIRTY_TWO: gl.constexpr, plan: GqaPlan) -> Registers:
    """Loads the B operands of two products. Every step reads them again, because the sums need the registers."""
    words = ldmatrix(
        query_address(EIGHT * MMA_ROWS + (lane_index() & 7), plan) + 64 * THIRTY_TWO + (lane_index() >> 3) * 16
    )
    return [(words[2 * i], words[2 * i + 1]) for i in indices(2)]


@gluon.jit
def _mma_of(acc: Registers, a: Registers, b: Registers, plan: GqaPlan) -> Registers:
    return mma(acc, a, b[0], b[1], plan.mma_element)


@gluon.jit
def _operands(tile: gl.tensor, PAIR: gl.constexpr, ARE_VALUES: gl.constexpr, plan: GqaPlan) -> Registers:
    """Loads the A operands in a pair of each head's vectors: one of 16-bit values, or two of E4M3."""
    words = ldmatrix(tile + place_in_stage(lane_index() & 15, 2 * PAIR + (lane_index() >> 4), plan), ARE_VALUES)
    if not plan.is_fp8:
        operands: Registers = ((words[0], words[2], words[1], words[3]),) if ARE_VALUES else (words,)
    elif ARE_VALUES:
        # A transposed word has two channels of one key and then of the next. An operand has two keys of one channel.
        operands = [e4m3_to_fp16([prmt(words[2 * i + j], 0, 0x3120) for j in indices(2)]) for i in indices(2)]
    else:
        wide = e4m3_to_fp16(words)
        operands = [(wide[4 * i], wide[4 * i + 2], wide[4 * i + 1], wide[4 * i + 3]) for i in indices(2)]
    return operands


@gluon.jit
def _products(keys: gl.tensor, EIGHTS: gl.constexpr, plan: GqaPlan) -> Registers:
    products = [zero_registers(4) for _ in indices(EIGHTS)]
    for part in gl.static_range(plan.head_dim // 32):
        if plan.is_fp8:
            a = _operands(keys, part, False, plan)
        else:
            a = [_operands(keys, 2 * part + i, False, plan)[0] for i in indices(2)]
        b = [_query_operands(e, part, plan) for e in indices(EIGHTS)]
        for i in gl.static_range(2):
            products = [_mma_of(products[e], a[i], b[e][i], plan) for e in indices(EIGHTS)]
    return products


@gluon.jit
def _scores(
    products: Registers,
    EIGHT: gl.constexpr,
    first: gl.tensor,
    scale: gl.tensor,
    request: Request,
    block: Block,
    plan: GqaPlan,
) -> Registers:
    age = request.length - first - (lane_index() >> 2)
    ages = [age + draft_and_head(_acc_query(EIGHT, i), request, block, plan)[0] for i in indices(2)]
    return [masked(score_of(products[i], scale, plan), ages[i % 2] - i // 2 * 8, plan) for i in indices(4)]


@gluon.jit
def _weight_operands(scores: Registers, row_max: Registers, plan: GqaPlan) -> Registers:
    weights = [fast_exp2(scores[i] - row_max[i % 2]) for i in indices(4)]
    return [movmatrix(pack_pair(weights[2 * half], weights[2 * half + 1], plan.mma_element)) for half in indices(2)]


@gluon.jit
def _accumulated(
    states: Registers, decays: Registers, values: Registers, weights: Registers, SIXTEEN: gl.constexpr, plan: GqaPlan
) -> Registers:
    decayed = [[states[e].acc[SIXTEEN][i] * decays[e][i % 2] for i in indices(4)] for e in indices(len(states))]
    return [_mma_of(decayed[e], values, weights[e], plan) for e in indices(len(states))]


@gluon.jit
def narrow_step(
    states: Registers,
    stage: Stage,
    first: gl.tensor,
    scale: gl.tensor,
    warp: gl.tensor,
    request: Request,
    block: Block,
    plan: GqaPlan,
) -> tuple[Registers, gl.tensor]:
    """Attends to the keys from position `first` on, and frees their stage. Also gives its next step's entry."""
    sync_warp()
    EIGHTS: gl.constexpr = len(states)
    products = _products(stage.keys, EIGHTS, plan)
    scores = [_scores(products[e], e, first, scale, request, block, plan) for e in indices(EIGHTS)]
    best = [gl.maximum(scores[i // 2][i % 2], scores[i // 2][2 + i % 2]) for i in indices(2 * EIGHTS)]
    for bit in gl.static_range(2, 5):  # all together, as shuffles are slow
        best = [gl.maximum(score, shuffle_xor(score, 1 << bit)) for score in best]
    row_max = [[gl.maximum(states[e].row_max[i], best[2 * e + i]) for i in indices(2)] for e in indices(EIGHTS)]
    decays = [[fast_exp2(states[e].row_max[i] - row_max[e][i]) for i in indices(2)] for e in indices(EIGHTS)]
    weights = [_weight_operands(scores[e], row_max[e], plan) for e in indices(EIGHTS)]

    sums: Registers = ()
    for pair in gl.static_range(plan.head_bytes // 32):
        a = _operands(stage.keys + plan.stage_bytes // 2, pair, True, plan)
        sums += [_accumulated(states, decays, a[i], weights, pair * len(a) + i, plan) for i in indices(len(a))]
    ones = [gl.to_tensor(FP16_ONES if plan.mma_element == "f16" else BF16_ONES) for _ in indices(4)]
    sums += (_accumulated(states, decays, ones, weights, plan.head_dim // 16, plan),)
    entry = next_entry(stage)
    sync_warp()
    return [Attended(row_max[e], [sums[j][e] for j in indices(len(sums))]) for e in indices(EIGHTS)], entry


@gluon.jit
def store_narrow(states: Registers, warp: gl.tensor, plan: GqaPlan) -> None:
    for eight in gl.static_range(len(states)):
        for odd in gl.static_range(2):
            row, acc = stored_row(warp, _acc_query(eight, odd), plan), states[eight].acc
            for i in gl.static_range(plan.head_dim // 8):
                value = acc[i // 2][i % 2 * 2 + odd]
                store_shared(row + 4 * _acc_channel(i // 2, i % 2, plan), (as_word(value),), True)
            ends = as_word(states[eight].row_max[odd]), as_word(acc[plan.head_dim // 16][odd])
            store_shared(row + 4 * plan.head_dim, ends, lane_index() < 4)
