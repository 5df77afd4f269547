"""From the heads and the batch to the tiling of ordinary attention, as measured on an H200."""

import triton

from muse_kernels.attention.gqa.plan import MMA_ROWS, WARP_KEYS, WIDE_ROWS, GqaTiling
from muse_kernels.hopper.compile_time import padded, rounded_up
from muse_kernels.hopper.launch import H200_SMS

MOST_BLOCK_SUMS = 4096  # of a narrow block, for which a warp has registers
LIGHT_BLOCK_SUMS = 1024  # for which 128 registers are enough
MOST_NARROW_QUERIES = 16  # of a KV head. With more, `mma.sync` cannot keep up with the memory.
MOST_UNSHARED_KEYS = 256  # in a window, for which cutting requests into shares costs more than it evens out
RING_BYTES = 128 << 10  # of an SM, in narrow stages
WIDE_RING_BYTES = 192 << 10
MOST_STAGES = 4
LEAST_SHARE_KEYS = 128
RESTART_BYTES, WIDE_RESTART_BYTES = 64 << 10, 192 << 10  # that an SM could read while it begins on another request


def _lane_requests(requests: int) -> int:
    """Few sizes, since each is a kernel of its own."""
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
    if q_len * group > MOST_NARROW_QUERIES and head_dim >= 64:
        return _wide_tiling(requests, head_dim, head_bytes, most_keys)
    return _narrow_tiling(requests, kv_heads, q_len * group, head_dim, head_bytes, most_keys)
