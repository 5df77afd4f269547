"""What the decode kernel knows at compile time, and its shared memory."""

from typing import NamedTuple

from triton.experimental.gluon import language as gl

from muse_kernels.attention.combine import COMBINE_BYTES, Combining
from muse_kernels.attention.problem import GROUP, HEAD_DIM
from muse_kernels.attention.splits import KV_HEADS, ROW_BYTES, SplitPlan
from muse_kernels.hopper.shared_layout import SharedLayout

STEP_KEYS = gl.constexpr(16)  # a warp's tile
CTA_BARRIER = gl.constexpr(9)

QUERY_BYTES = gl.constexpr(2 * GROUP * HEAD_DIM)  # for each KV head

DECODE_SMEM = SharedLayout(
    queries=KV_HEADS * QUERY_BYTES,  # in FP16, as B operands
    new_key_and_value=2 * ROW_BYTES,
    parts_table=COMBINE_BYTES,
)
NEW_KEY = gl.constexpr(DECODE_SMEM["new_key_and_value"])
DECODE_COMBINE_AT = gl.constexpr(DECODE_SMEM["parts_table"])
WARP_STAGES = gl.constexpr(DECODE_SMEM.size)  # a stage for each warp follows

DECODE_STAGE = SharedLayout(keys=STEP_KEYS * ROW_BYTES, values=STEP_KEYS * ROW_BYTES)
STAGE_VALUES = gl.constexpr(DECODE_STAGE["values"])
STAGE_BYTES = gl.constexpr(DECODE_STAGE.size)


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
