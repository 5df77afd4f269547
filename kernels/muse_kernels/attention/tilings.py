"""From an attention step's shape to its tiling, as measured on an H200."""

import triton

from muse_kernels.attention.general import AttentionTiling
from muse_kernels.attention.problem import GROUP, HEAD_DIM
from muse_kernels.hopper.compile_time import padded
from muse_kernels.hopper.tables import tiling_for

MERGED_PARTS = 128  # as many as one program holds in registers
SHORT_CONTEXT = 4096

# (is the context short, is there one new token) -> the most requests that a tiling serves -> the tiling.
# Here `splits` is for the whole batch, and is shared out among the requests.
ATTENTION_TILINGS = {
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


def attention_tiling(
    requests: int, q_len: int, kv_heads: int, most_keys: int, group: int, head_dim: int
) -> AttentionTiling:
    tilings = ATTENTION_TILINGS[most_keys <= SHORT_CONTEXT, q_len == 1]
    tiling = tiling_for(requests, tilings, tilings[max(tilings)])
    if kv_heads % 2 or group > GROUP.value or head_dim > HEAD_DIM.value:
        tiling = tiling._replace(kv_heads=1)
    if head_dim > HEAD_DIM.value:  # a step keeps its bytes
        tiling = tiling._replace(keys=max(32, tiling.keys * HEAD_DIM.value // head_dim))
    splits = max(1, min(2 * tiling.splits // (requests * kv_heads), triton.cdiv(most_keys, tiling.keys), MERGED_PARTS))
    merged_heads = 1 if requests <= 2 else min(8, group, MERGED_PARTS // padded(splits))
    return tiling._replace(splits=splits, merged_heads=merged_heads)
