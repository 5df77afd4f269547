"""From an attention step's shape to its tiling, as measured on an H200."""

import triton

from muse_kernels.attention.general import AttentionTiling

MERGED_PARTS = 128  # as many as one program holds in registers


def attention_tiling(requests: int, q_len: int, kv_heads: int, most_keys: int) -> AttentionTiling:
    is_decode = q_len == 1
    shared_heads = 2 if is_decode and kv_heads % 2 == 0 else 1
    splits = max(1, min(512 * shared_heads // (requests * kv_heads), triton.cdiv(most_keys, 128), MERGED_PARTS))
    merged_heads = min(8, MERGED_PARTS // triton.next_power_of_2(splits))
    return AttentionTiling(splits, keys=64, stages=3, kv_heads=shared_heads, merged_heads=merged_heads)
