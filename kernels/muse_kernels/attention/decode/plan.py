"""What the decode kernel knows at compile time, and its shared memory."""

from typing import NamedTuple

from triton.experimental.gluon import language as gl

from muse_kernels.attention.combine import COMBINE_BYTES, Combining
from muse_kernels.attention.problem import GROUP, HEAD_DIM
from muse_kernels.attention.splits import KV_HEADS, ROW_BYTES, SplitPlan

STEP_KEYS = gl.constexpr(16)  # a warp's tile
CTA_BARRIER = gl.constexpr(9)

# Shared memory has the FP16 queries as B operands, the new key and value, a table of parts, and a stage for each warp.
# A stage has a step's keys, and then its values.
QUERY_BYTES = gl.constexpr(2 * GROUP * HEAD_DIM)  # of a KV head
NEW_KEY = gl.constexpr(KV_HEADS * QUERY_BYTES)
DECODE_COMBINE_AT = gl.constexpr(NEW_KEY + 2 * ROW_BYTES)
WARP_STAGES = gl.constexpr(DECODE_COMBINE_AT + COMBINE_BYTES)
STAGE_VALUES = gl.constexpr(STEP_KEYS * ROW_BYTES)
STAGE_BYTES = gl.constexpr(2 * STAGE_VALUES)


class DecodeTiling(NamedTuple):
    splits: int  # as in SplitPlan
    warps: int


class DecodePlan(NamedTuple):
    split: SplitPlan
    combining: Combining
    page: gl.constexpr
    has_rope: gl.constexpr
    prefetches_table: gl.constexpr
    is_cache_ready: gl.constexpr
