"""From the experts' shape and the batch to the kernel and its tiling, as measured on an H200."""

import triton

from muse_kernels.hopper.compile_time import padded
from muse_kernels.hopper.launch import INTERPRETED
from muse_kernels.hopper.tables import tiling_for
from muse_kernels.moe.general import ExpertTiling
from muse_kernels.moe.one_token.joined_plan import MOST_TURNS, JoinedPlan, plan_joined
from muse_kernels.moe.one_token.plan import MULTIPLYING_CTAS, most_n_tiles
from muse_kernels.moe.stream.plan import CONSUMER_THREADS, StreamTiling
from muse_kernels.moe.stream.weights import StreamExperts

MOST_STREAM_TOKENS = 512
# Many experts with a post-norm are Muse Spark's. Each gets only one token in 32, so their tiles stay short for longer.
LEAST_SPARSE_EXPERTS, MOST_SPARSE_STREAM_TOKENS = 32, 1024
MOST_MASK_BITS = 1 << 16  # one for each expert and token, which every CTA of the streaming kernel has to count
# Below these widths too many of its warps have no unit, and above them a warp has no registers for its activations.
ONE_TOKEN_WIDTHS = range(1536, 8192 + 1)
JOINED_SLOTS = 2

# the most tokens that a tiling serves -> the tiling
STREAM_TILINGS = {
    1: StreamTiling(tile=1, up_n_tiles=2, down_n_tiles=2, finish_routes=3, evict_first=False),
    8: StreamTiling(tile=8, up_n_tiles=4, down_n_tiles=2, stages=4, guessed_bytes=24 * 1024),
    16: StreamTiling(tile=16, up_n_tiles=4, down_n_tiles=4, stages=4, fine_experts=2, guessed_bytes=24 * 1024),
    32: StreamTiling(
        tile=32,
        up_n_tiles=4,
        down_n_tiles=4,
        stages=4,
        gathers=True,
        lead_experts=3,
        fine_experts=3,
        guessed_bytes=24 * 1024,
    ),
}
LARGE_STREAM_TILING = StreamTiling(
    tile=96,
    up_n_tiles=8,
    down_n_tiles=4,
    stages=4,
    gathers=True,
    lead_experts=4,
    fine_experts=4,
    finish_tokens=2,
    finish_routes=3,
)
# Measured on gpt-oss's and Qwen3's experts, where gathering and tall tiles pay only at larger batches.
MOST_SMALL_EXPERT_WEIGHTS = 32 << 20
SMALL_EXPERT_TILINGS = {
    1: STREAM_TILINGS[1],
    8: STREAM_TILINGS[8],
    32: STREAM_TILINGS[16],
    128: LARGE_STREAM_TILING._replace(tile=40, lead_experts=2, fine_experts=2),
}
MOST_SHARED_EXPERTS = 64  # A rank with more seldom has only some of a layer's, so all of a token's routes are local.
FINISHED_VECTORS = 8  # A thread has registers for this many, over all the routes that it waits for at once.

# For the kernels in plain Triton: the most tokens that a tiling serves -> the tiling.
EXPERT_TILINGS = {
    2: ExpertTiling(routes=16, rows=64, stages=3),
    256: ExpertTiling(routes=16, rows=128, stages=2),
}
LARGE_EXPERT_TILING = ExpertTiling(routes=32, rows=128, stages=2)
INTERPRETED_ROWS = 256  # the interpreter's time goes by the number of programs


def suits_one_token(tokens: int, top_k: int, weights: StreamExperts, sms: int) -> bool:
    is_tuned = tokens == 1 and len(weights.norm.gain) in ONE_TOKEN_WIDTHS and weights.inner in ONE_TOKEN_WIDTHS
    return is_tuned and most_n_tiles(weights, top_k) <= 32 and sms > MULTIPLYING_CTAS.value  # a lane to an N tile


def joined_plan(tokens: int, top_k: int, weights: StreamExperts, sms: int) -> JoinedPlan | None:
    if tokens != 1 or weights.norm.width:
        return None
    plan = plan_joined(weights, top_k, sms, JOINED_SLOTS)
    return plan if plan.most_turns <= MOST_TURNS else None


def _with_finish(tiling: StreamTiling, top_k: int, weights: StreamExperts) -> StreamTiling:
    """Lets the last step take as many tokens and routes at once as a thread has registers for."""
    hidden = len(weights.norm.gain)
    row_channels = 8 * CONSUMER_THREADS.value
    tokens = tiling.finish_tokens if hidden <= row_channels else 1
    routes = max(min(FINISHED_VECTORS // triton.cdiv(tokens * hidden, row_channels), top_k), 1)
    takes_all = not weights.norm.width and len(weights.down.packed) > MOST_SHARED_EXPERTS
    return tiling._replace(
        finish_tokens=tokens, finish_routes=routes if takes_all else min(tiling.finish_routes, routes)
    )


def stream_tiling(tokens: int, top_k: int, weights: StreamExperts) -> StreamTiling | None:
    """Returns None for a batch that the grouped GEMM should take."""
    is_sparse = weights.norm.width and len(weights.down.packed) >= LEAST_SPARSE_EXPERTS
    most_tokens = MOST_SPARSE_STREAM_TOKENS if is_sparse else MOST_STREAM_TOKENS
    if tokens > most_tokens or padded(tokens) * len(weights.down.packed) > MOST_MASK_BITS:
        return None
    is_small = 3 * len(weights.norm.gain) * weights.inner <= MOST_SMALL_EXPERT_WEIGHTS
    tiling = tiling_for(tokens, SMALL_EXPERT_TILINGS if is_small else STREAM_TILINGS, LARGE_STREAM_TILING)
    if 32 < tokens <= 64 and len(weights.down.packed) > MOST_SHARED_EXPERTS:  # most of which then have light tiles
        tiling = STREAM_TILINGS[16]._replace(finish_tokens=2)
    return _with_finish(tiling, top_k, weights)


def expert_tiling(tokens: int) -> ExpertTiling:
    tiling = tiling_for(tokens, EXPERT_TILINGS, LARGE_EXPERT_TILING)
    return tiling._replace(rows=INTERPRETED_ROWS) if INTERPRETED else tiling
