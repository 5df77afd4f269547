"""Hands a part's FP32 sums to the CTA that stores the tile. Each warp sends its own to the same warp there.

A slot starts with a flag for each warp. The memory is not cleared beforehand, which would take a launch. Instead a
raised flag is 64 arbitrary bits mixed with its own address, and the reader lowers it again, so that stale memory does
not look like one.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_global, store_global
from muse_kernels.hopper.threads import (
    Registers,
    as_float,
    as_word,
    ballot,
    lane_index,
    no_unroll,
    sync_warp,
    thread_index,
)
from muse_kernels.projections.gemm.plan import GEMM_CTA_N, GEMM_WARPS, SplitTiles

FLAGS_WORDS = gl.constexpr(32)  # a line, with two words for each warp
RAISED_LOW, RAISED_HIGH = gl.constexpr(0x6B8E3D59), gl.constexpr(0x7FA37F95)  # the second is NaN in FP32 and in BF16
VECTOR_PITCH = gl.constexpr(4 * 32 * GEMM_WARPS)  # in words, from one of a thread's vectors to its next
COLLECTED_VECTORS = gl.constexpr(16)  # at once, for which a thread has registers beside its sums


@gluon.constexpr_function
def slot_words(tile_m: int) -> int:
    return FLAGS_WORDS.value + tile_m * GEMM_CTA_N.value


@gluon.jit
def _flag_and_vectors(slot: gl.tensor, split: SplitTiles, TILE_M: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Returns the addresses of this warp's flag in the slot, and of this thread's first vector."""
    start = split.partials + slot * slot_words(TILE_M)
    return start + 2 * (thread_index() >> 5), start + FLAGS_WORDS + 4 * thread_index()


@gluon.jit
def _raised(flag: gl.tensor) -> Registers:
    return flag.to(gl.int64).to(gl.int32) ^ RAISED_LOW, gl.to_tensor(RAISED_HIGH)


@gluon.jit
def post_partials(acc: Registers, part: gl.tensor, split: SplitTiles) -> None:
    flag, vectors = _flag_and_vectors(part - split.tiles, split, 2 * len(acc))
    for vector in gl.static_range(len(acc) // 4):
        words = [as_word(acc[4 * vector + i]) for i in indices(4)]
        store_global(vectors + vector * VECTOR_PITCH, words, True, "st.global.cg")
    sync_warp()
    store_global(flag, _raised(flag), lane_index() == 0, "st.release.gpu.global")


@gluon.jit
def _await_flag(flag: gl.tensor) -> None:
    is_waiting = True
    while is_waiting:
        found = load_global(flag, True, (0, 0), "ld.acquire.gpu.global")
        is_waiting = ballot((found[0] != _raised(flag)[0]) | (found[1] != _raised(flag)[1])) != 0
    store_global(flag, (0, 0), lane_index() == 0, "st.relaxed.gpu.global")


@gluon.jit
def _added(acc: Registers, vectors: gl.tensor, FIRST: gl.constexpr) -> Registers:
    """Adds the vectors from `FIRST` on to the sums, as many as are collected at once."""
    COUNT: gl.constexpr = min(COLLECTED_VECTORS, len(acc) // 4 - FIRST)
    loaded = [
        load_global(vectors + (FIRST + i) * VECTOR_PITCH, True, (0, 0, 0, 0), "ld.global.cg") for i in indices(COUNT)
    ]
    sums = [acc[4 * FIRST + i] + as_float(loaded[i // 4][i % 4]) for i in indices(4 * COUNT)]
    return acc[: 4 * FIRST] + sums + acc[4 * (FIRST + COUNT) :]


@gluon.jit
def with_partials(acc: Registers, part: gl.tensor, split: SplitTiles) -> Registers:
    """Adds a tile's other parts to its first, in their order along K."""
    for slot in range(part, split.slots, split.tiles):
        no_unroll()
        flag, vectors = _flag_and_vectors(slot, split, 2 * len(acc))
        _await_flag(flag)
        for first in gl.static_range(0, len(acc) // 4, COLLECTED_VECTORS):
            acc = _added(acc, vectors, first)
    return acc
