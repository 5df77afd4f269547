"""What the decode kernel knows at compile time, and its shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.combine import Combining
from muse_kernels.attention.problem import GROUP, HEAD_DIM
from muse_kernels.attention.splits import KV_HEADS, ROW_BYTES, SplitPlan, Splitting
from muse_kernels.hopper.memory import shared_base
from muse_kernels.hopper.shared_layout import SharedLayout

STEP_KEYS = gl.constexpr(16)  # a warp's tile
CTA_BARRIER = gl.constexpr(9)

QUERY_BYTES = gl.constexpr(2 * GROUP * HEAD_DIM)  # for each KV head

DECODE_SMEM = SharedLayout(
    queries=KV_HEADS * QUERY_BYTES,  # in FP16, as B operands
    new_key_and_value=2 * ROW_BYTES,
)
NEW_KEY = gl.constexpr(DECODE_SMEM["new_key_and_value"])
WARP_STAGES = gl.constexpr(DECODE_SMEM.size)  # A stage for each warp follows, and then the combining's area.

DECODE_STAGE = SharedLayout(keys=STEP_KEYS * ROW_BYTES, values=STEP_KEYS * ROW_BYTES)
STAGE_VALUES = gl.constexpr(DECODE_STAGE["values"])
STAGE_BYTES = gl.constexpr(DECODE_STAGE.size)


class DecodeTiling(NamedTuple):
    splitting: Splitting
    warps: int


class DecodePlan(NamedTuple):
    split: SplitPlan
    combining: Combining
    page: gl.constexpr
    has_rope: gl.constexpr
    prefetches_table: gl.constexpr
    is_cache_ready: gl.constexpr


@gluon.jit
def decode_combining_area() -> gl.tensor:
    return shared_base() + WARP_STAGES + gl.num_warps() * STAGE_BYTES
