"""From the heads and the batch to an attention kernel's tiling, as measured on an H200.

`gqa_tiling` is for ordinary attention. The others are for Muse Spark's, and give None for a shape that their
kernel does not serve.
"""

import torch
import triton

from muse_kernels.attention.decode.plan import STEP_KEYS, DecodeTiling
from muse_kernels.attention.general import AttentionTiling
from muse_kernels.attention.gqa.plan import MMA_ROWS, WARP_KEYS, WIDE_ROWS, GqaTiling
from muse_kernels.attention.problem import GROUP, HEAD_DIM, AttentionRule, PagedCache
from muse_kernels.attention.splits import KV_HEADS, MOST_BALANCED_REQUESTS, Splitting, most_cached_keys
from muse_kernels.attention.verify.plan import DRAFTS, TILE_KEYS
from muse_kernels.attention.window.plan import MOST_DRAFTS, WindowTiling
from muse_kernels.hopper.clusters import FILLED_SMS
from muse_kernels.hopper.compile_time import padded, rounded_up
from muse_kernels.hopper.launch import H200_SMS, sm_count
from muse_kernels.hopper.tables import tiling_for

MOST_BLOCK_SUMS = 4096  # of a narrow block, for which a warp has registers
LIGHT_BLOCK_SUMS = 1024  # for which 128 registers are enough
MOST_NARROW_QUERIES = 16  # of a KV head, and twice that for heads of 256 bytes. With more, `mma.sync` is the limit.
MOST_UNSHARED_KEYS = 256  # in a window, for which cutting requests into shares costs more than it evens out
RING_BYTES = 128 << 10  # of an SM, in narrow stages
WIDE_RING_BYTES = 192 << 10
MOST_STAGES = 4
LEAST_SHARE_KEYS = 128
RESTART_BYTES, WIDE_RESTART_BYTES = 64 << 10, 192 << 10  # that an SM could read while it begins on another request

LONGEST_WINDOW = 2048
# the most clusters that a tiling serves -> the tiling
WINDOW_TILINGS: dict[int, WindowTiling | None] = {
    16: WindowTiling(ctas=16, warps=4, pieces=1),
    32: WindowTiling(ctas=8, warps=4, pieces=2),
}
MOST_SPLITS = 128  # whose parts a CTA collects with two loads of each lane
MOST_DECODE_CLUSTER = 4  # One token's parts are so small that a mailbox does as well as a larger cluster.
MOST_SHORT_SPLIT_STEPS = 32  # for which eight warps keep enough rows on their way
MERGED_PARTS = 128  # as many as one program holds in registers
SHORT_CONTEXT = 4096

# (is the context short, is there one new token) -> the most requests that a tiling serves -> the tiling.
# Here `splits` is for the whole batch, and is shared out among the requests.
GENERAL_TILINGS = {
    (True, True): {2: AttentionTiling(64, 64, stages=1), 32: AttentionTiling(128, 128, stages=5)},
    (True, False): {
        2: AttentionTiling(64, 64, stages=1),
        32: AttentionTiling(128, 64, stages=5, fp8_queries=True),
    },
    (False, True): {2: AttentionTiling(128, 128, stages=5), 32: AttentionTiling(528, 128, stages=5, kv_heads=2)},
    (False, False): {
        2: AttentionTiling(128, 128, stages=5, fp8_queries=True),
        32: AttentionTiling(264, 64, stages=5, fp8_queries=True),
    },
}


def _lane_requests(requests: int) -> int:
    """Returns how many requests a lane counts. There are few choices, since each is a kernel of its own."""
    return 1 if requests <= 32 else max(padded(triton.cdiv(requests, 32)), 8)


def _narrow_tiling(
    requests: int, kv_heads: int, queries: int, head_dim: int, head_bytes: int, most_keys: int
) -> GqaTiling:
    blocks = triton.cdiv(queries, min(32, MOST_BLOCK_SUMS // head_dim))
    rows, warps = rounded_up(triton.cdiv(queries, blocks), MMA_ROWS.value), 8
    is_light, step_bytes = rows * head_dim <= LIGHT_BLOCK_SUMS, 2 * WARP_KEYS.value * head_bytes
    registers = 128 if is_light else 255
    if 0 < most_keys <= MOST_UNSHARED_KEYS:
        stages = min(RING_BYTES // 2 // (warps * step_bytes), triton.cdiv(most_keys, WARP_KEYS.value * warps))
        return GqaTiling(rows, warps, max(stages, 1), ctas_per_sm=0, registers=registers)
    # Where each has several requests, an SM gets two CTAs, so that one streams while the other starts on the next.
    ctas = 2 if is_light and requests * kv_heads > H200_SMS else 1
    warps //= ctas
    return GqaTiling(
        rows=rows,
        warps=warps,
        stages=max(min(RING_BYTES // (ctas * warps * step_bytes), MOST_STAGES), 1),
        ctas_per_sm=ctas,
        registers=registers,
        lane_requests=_lane_requests(requests),
        least_share=LEAST_SHARE_KEYS // WARP_KEYS.value,
        restart=RESTART_BYTES // (ctas * step_bytes) if requests > 1 else 0,
    )


def _wide_tiling(requests: int, head_dim: int, head_bytes: int, most_keys: int) -> GqaTiling:
    step_bytes, widened_stages = 2 * WIDE_ROWS.value * head_bytes, 2 if head_bytes == head_dim else 0
    if 0 < most_keys <= MOST_UNSHARED_KEYS:
        return GqaTiling(WIDE_ROWS.value, warps=4, stages=2, ctas_per_sm=0, registers=255, vectors=4)
    teams = 1 if head_dim > 128 else 2
    return GqaTiling(
        rows=WIDE_ROWS.value,
        warps=4 * teams,
        stages=min(WIDE_RING_BYTES // (teams * step_bytes) - widened_stages, MOST_STAGES),
        ctas_per_sm=1,
        registers=255,
        vectors=4 if head_dim <= 128 else 2,
        lane_requests=_lane_requests(requests),
        least_share=LEAST_SHARE_KEYS // WIDE_ROWS.value,
        restart=triton.cdiv(WIDE_RESTART_BYTES, step_bytes) if requests > 1 else 0,
    )


def gqa_tiling(
    requests: int, kv_heads: int, q_len: int, group: int, head_dim: int, head_bytes: int, window: int
) -> GqaTiling:
    most_keys = window + q_len - 1 if window else 0  # 0 for any number
    most_narrow = MOST_NARROW_QUERIES * (2 if (head_dim, head_bytes) == (128, 256) else 1)
    if q_len * group > most_narrow and head_dim >= 64:
        return _wide_tiling(requests, head_dim, head_bytes, most_keys)
    return _narrow_tiling(requests, kv_heads, q_len * group, head_dim, head_bytes, most_keys)


def with_whole_heads(tiling: GqaTiling, head_dim: int) -> GqaTiling:
    """Adapts a tiling to a norm of the result. Few lanes finish a query, so that the others can collect its parts."""
    return tiling._replace(vectors=min(head_dim // 16, 4), registers=255)


def window_tiling(qkv: torch.Tensor, cache: PagedCache, rule: AttentionRule) -> WindowTiling | None:
    (requests, q_len, _), kv_heads = qkv.shape, cache.k.shape[2]
    if not 0 < rule.window <= LONGEST_WINDOW or q_len > MOST_DRAFTS.value:
        return None
    if sm_count(qkv.device) < H200_SMS:  # a part of a GPU may have no room for a cluster of 16
        return None
    return tiling_for(requests * q_len * kv_heads, WINDOW_TILINGS, None)


def _splitting(
    requests: int, splits: int, rule: AttentionRule, sms: int, most_cluster: int = max(FILLED_SMS)
) -> Splitting:
    """Under a window, the time that a cluster saves is worth up to a quarter of the splits."""
    cluster = min(splits, max(ctas for ctas, filled in FILLED_SMS.items() if requests * ctas <= filled))
    if rule.window and sms >= H200_SMS and 1 < cluster <= most_cluster and 4 * cluster >= 3 * splits:
        return Splitting(cluster, is_cluster=True)
    return Splitting(splits)


def decode_tiling(qkv: torch.Tensor, cache: PagedCache, rule: AttentionRule) -> DecodeTiling | None:
    (requests, q_len, _), sms = qkv.shape, sm_count(qkv.device)
    if cache.k.shape[2] != KV_HEADS.value or q_len != 1 or requests > sms:
        return None
    if not rule.window and 1 < requests <= MOST_BALANCED_REQUESTS:
        return DecodeTiling(Splitting(0), warps=16)
    steps = triton.cdiv(most_cached_keys(cache, rule) + 1, STEP_KEYS.value)
    splits = min(sms // requests, triton.cdiv(steps, 16), MOST_SPLITS)
    splitting = _splitting(requests, splits, rule, sms, MOST_DECODE_CLUSTER)
    is_short = rule.window and steps <= MOST_SHORT_SPLIT_STEPS * splitting.splits
    return DecodeTiling(splitting, warps=8 if is_short else 16)


def verify_splitting(qkv: torch.Tensor, cache: PagedCache, rule: AttentionRule) -> Splitting | None:
    (requests, q_len, _), sms = qkv.shape, sm_count(qkv.device)
    if cache.k.shape[2] != KV_HEADS.value or q_len != DRAFTS.value or requests > sms:
        return None
    if not rule.window and 1 < requests <= MOST_BALANCED_REQUESTS:
        return Splitting(0)
    # A CTA takes a single tile where that leaves half the GPU free to combine, and otherwise one for each pair.
    tiles = 1 + triton.cdiv(most_cached_keys(cache, rule), TILE_KEYS.value)
    splits = tiles if requests * tiles <= sms // 2 else min(sms // requests, triton.cdiv(tiles, 2))
    return _splitting(requests, splits, rule, sms)


def attention_tiling(
    requests: int, q_len: int, kv_heads: int, most_keys: int, group: int, head_dim: int
) -> AttentionTiling:
    tilings = GENERAL_TILINGS[most_keys <= SHORT_CONTEXT, q_len == 1]
    tiling = tiling_for(requests, tilings, tilings[max(tilings)])
    if kv_heads % 2 or group > GROUP.value or head_dim > HEAD_DIM.value:
        tiling = tiling._replace(kv_heads=1)
    if head_dim > HEAD_DIM.value:  # a step keeps its bytes
        tiling = tiling._replace(keys=max(32, tiling.keys * HEAD_DIM.value // head_dim))
    splits = max(1, min(2 * tiling.splits // (requests * kv_heads), triton.cdiv(most_keys, tiling.keys), MERGED_PARTS))
    merged_heads = 1 if requests <= 2 else min(8, group, MERGED_PARTS // padded(splits))
    return tiling._replace(splits=splits, merged_heads=merged_heads)
