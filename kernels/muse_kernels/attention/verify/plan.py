"""What the verify kernel knows at compile time, and its shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.combine import Combining
from muse_kernels.attention.splits import Q_HEADS, ROW_BYTES, KVSplit, SplitPlan
from muse_kernels.hopper.barriers import BARRIER_BYTES, PipelineState
from muse_kernels.hopper.memory import shared_base
from muse_kernels.hopper.shared_layout import SharedLayout
from muse_kernels.hopper.wgmma import SWIZZLE_PERIOD

DRAFTS = gl.constexpr(8)  # With a KV head's eight queries, they fill wgmma's 64 rows.
TILE_KEYS = gl.constexpr(64)  # a request's first tile has only the drafts
MMA_THREADS = gl.constexpr(512)  # two pairs of consumer warpgroups, which take alternate tiles
PAIR_THREADS = gl.constexpr(256)  # a warpgroup for each KV head
LOAD_THREADS = gl.constexpr(128)
PREPARED_BARRIER, SWAP_BARRIER = gl.constexpr(9), gl.constexpr(10)

KV_STAGES = gl.constexpr(4)
TILE_BYTES = gl.constexpr(TILE_KEYS * ROW_BYTES)
QUERY_PITCH = gl.constexpr(80)
SWAP_PITCH = gl.constexpr(16 * MMA_THREADS)

# The first four parts are rings, into which a CTA's tiles go by their number.
VERIFY_SMEM = SharedLayout(
    wide_values=KV_STAGES * 2 * TILE_BYTES,  # in FP16, a tile for each KV head
    cached_values=KV_STAGES * TILE_BYTES,  # in E4M3, until they are widened
    cached_keys=2 * KV_STAGES * TILE_BYTES,  # twice as deep, since they stay until the consumers are done
    page_entries=2 * KV_STAGES * 4 * TILE_KEYS,
    queries=DRAFTS * Q_HEADS * QUERY_PITCH,  # in E4M3, as [token, KV head, head]
    new_rows=DRAFTS * 2 * ROW_BYTES,  # the drafts' keys and values, as the cache has them
    swapped_rows=3 * SWAP_PITCH,  # the pairs swap these at the end of a split
    barriers=2 * BARRIER_BYTES * KV_STAGES,
)
CACHED_VALUES = gl.constexpr(VERIFY_SMEM["cached_values"])
CACHED_KEYS = gl.constexpr(VERIFY_SMEM["cached_keys"])
PAGE_ENTRIES = gl.constexpr(VERIFY_SMEM["page_entries"])
QUERIES = gl.constexpr(VERIFY_SMEM["queries"])
NEW_ROWS = gl.constexpr(VERIFY_SMEM["new_rows"])
SWAPPED_ROWS = gl.constexpr(VERIFY_SMEM["swapped_rows"])
STAGE_BARRIERS = gl.constexpr(VERIFY_SMEM["barriers"])
VERIFY_COMBINE_AT = gl.constexpr(VERIFY_SMEM.size)  # the combining's area comes last


class VerifyPlan(NamedTuple):
    split: SplitPlan
    combining: Combining
    page: gl.constexpr
    has_rope: gl.constexpr
    prefetches_table: gl.constexpr
    is_cache_ready: gl.constexpr


@gluon.jit
def tile_position(tile: gl.tensor, split: KVSplit) -> gl.tensor:
    """Returns the position of the first row in that tile of the split. Within a tile the positions rise."""
    return split.length - (split.first_tile + tile) * TILE_KEYS


@gluon.jit
def tile_pipeline(number: gl.tensor) -> PipelineState:
    gl.static_assert(KV_STAGES == 4, "the phase is bit 2 of the tile's number")
    return PipelineState(
        shared_base() + STAGE_BARRIERS, gl.to_tensor(KV_STAGES), number & KV_STAGES - 1, number >> 2 & 1
    )


@gluon.jit
def wide_values(number: gl.tensor) -> gl.tensor:
    return shared_base() + (number & KV_STAGES - 1) * (2 * TILE_BYTES)


@gluon.jit
def cached_values(number: gl.tensor) -> gl.tensor:
    return shared_base() + CACHED_VALUES + (number & KV_STAGES - 1) * TILE_BYTES


@gluon.jit
def cached_keys(number: gl.tensor) -> gl.tensor:
    gl.static_assert(CACHED_KEYS % SWIZZLE_PERIOD == 0 and TILE_BYTES % SWIZZLE_PERIOD == 0, "wgmma reads them")
    return shared_base() + CACHED_KEYS + (number & 2 * KV_STAGES - 1) * TILE_BYTES
