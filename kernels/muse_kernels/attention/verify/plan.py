"""What the verify kernel knows at compile time, and its shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.combine import COMBINE_BYTES, Combining
from muse_kernels.attention.splits import Q_HEADS, ROW_BYTES, KVSplit, SplitPlan
from muse_kernels.hopper.barriers import PipelineState
from muse_kernels.hopper.memory import shared_base
from muse_kernels.hopper.wgmma import SWIZZLE_PERIOD

DRAFTS = gl.constexpr(8)  # which with a KV head's eight queries fill wgmma's 64 rows
TILE_KEYS = gl.constexpr(64)  # a request's first tile has only the drafts
MMA_THREADS = gl.constexpr(512)  # two pairs of consumer warpgroups, which take alternate tiles
PAIR_THREADS = gl.constexpr(256)  # a warpgroup for each KV head
LOAD_THREADS = gl.constexpr(128)
PREPARED_BARRIER, SWAP_BARRIER = gl.constexpr(9), gl.constexpr(10)

# Shared memory has rings of tiles, into which a CTA's tiles go by their number: the values in FP16, a tile for each
# head; the values as cached, until they are widened; the keys, which stay for both waits; and page-table entries.
KV_STAGES = gl.constexpr(4)
TILE_BYTES = gl.constexpr(TILE_KEYS * ROW_BYTES)
CACHED_VALUES = gl.constexpr(2 * KV_STAGES * TILE_BYTES)
CACHED_KEYS = gl.constexpr(CACHED_VALUES + KV_STAGES * TILE_BYTES)
PAGE_ENTRIES = gl.constexpr(CACHED_KEYS + 2 * KV_STAGES * TILE_BYTES)
# Then the E4M3 queries as [token, KV head, head, 80 bytes], the drafts' cache rows, the rows that the pairs swap at
# the end of a split, a table of parts, and the stages' barriers.
QUERIES = gl.constexpr(PAGE_ENTRIES + 2 * KV_STAGES * 4 * TILE_KEYS)
QUERY_PITCH = gl.constexpr(80)
NEW_ROWS = gl.constexpr(QUERIES + DRAFTS * Q_HEADS * QUERY_PITCH)
SWAPPED_ROWS = gl.constexpr(NEW_ROWS + DRAFTS * 2 * ROW_BYTES)
SWAP_PITCH = gl.constexpr(16 * MMA_THREADS)
VERIFY_COMBINE_AT = gl.constexpr(SWAPPED_ROWS + 3 * SWAP_PITCH)
STAGE_BARRIERS = gl.constexpr(VERIFY_COMBINE_AT + COMBINE_BYTES)
VERIFY_SHARED_BYTES = gl.constexpr(STAGE_BARRIERS + 16 * KV_STAGES)


class VerifyPlan(NamedTuple):
    split: SplitPlan
    combining: Combining
    page: gl.constexpr
    has_rope: gl.constexpr
    prefetches_table: gl.constexpr
    is_cache_ready: gl.constexpr


@gluon.jit
def tile_position(tile: gl.tensor, split: KVSplit) -> gl.tensor:
    """Of the first row of that tile of the split. Within a tile the rows rise."""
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
