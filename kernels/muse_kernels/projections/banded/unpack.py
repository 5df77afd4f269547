"""Blocks back to plain rows, for the batches that cuBLAS multiplies more quickly. A CTA takes one block."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.copies import commit_copies, copy_granule, wait_copies
from muse_kernels.hopper.launch import LAUNCH_OPTIONS, wait_for_inputs
from muse_kernels.hopper.memory import keep_shared, load_shared, reserve_shared, shared_base, store_global, store_shared
from muse_kernels.hopper.numbers import pack_bf16
from muse_kernels.hopper.threads import integer_op, lane_index, sync_threads, sync_warp, thread_index, warp_index
from muse_kernels.projections.banded.blocks import BAND_HEIGHT, BLOCK_DEPTH, PLAIN_BLOCK_BYTES, Blocks, load_strip

UNPACKING_THREADS = gl.constexpr(128)
COPIED_BARRIER = gl.constexpr(8)
STRIP_ROWS = gl.constexpr(16)
ROW_PITCH = gl.constexpr(2 * BLOCK_DEPTH + 16)  # in shared memory; the padding spreads a warp's words over the banks


@gluon.jit
def _fetch_block(block: gl.tensor, BLOCK_BYTES: gl.constexpr) -> None:
    for first in gl.static_range(0, BLOCK_BYTES, 16 * UNPACKING_THREADS):
        byte = first + 16 * thread_index()
        copy_granule(shared_base() + byte, block + (byte >> 2), byte < BLOCK_BYTES)
    commit_copies()
    wait_copies(0)
    sync_threads(COPIED_BARRIER, UNPACKING_THREADS)


@gluon.jit
def _unpack_kernel(blocks: Blocks, rows: gl.tensor, K: gl.constexpr, BLOCK_BYTES: gl.constexpr) -> None:
    shared, strip = reserve_shared(PLAIN_BLOCK_BYTES + BAND_HEIGHT * ROW_PITCH), warp_index()
    block, band = gl.program_id(0), gl.program_id(1).to(gl.int64)
    _fetch_block(blocks.words + (band * (K // BLOCK_DEPTH) + block) * (BLOCK_BYTES // 4), BLOCK_BYTES)

    # A lane has scattered words of two rows. Through shared memory, eight lanes get a whole row's 128 bytes.
    operands, factors = load_strip(shared_base(), strip, BLOCK_BYTES), pack_bf16(blocks.factor, blocks.factor)
    staged = shared_base() + PLAIN_BLOCK_BYTES + strip * STRIP_ROWS * ROW_PITCH
    own = staged + (lane_index() >> 2) * ROW_PITCH + (lane_index() & 3) * 4
    for i in gl.static_range(len(operands)):
        pair = integer_op("mul.bf16x2 $0, $1, $2;", ",r,r", (operands[i], factors))
        store_shared(own + i % 2 * 8 * ROW_PITCH + i // 2 * 16, (pair,), True)
    sync_warp()
    places = [4 * i + (lane_index() >> 3) for i in indices(STRIP_ROWS // 4)]  # the even rows, then the odd ones
    granules = [load_shared(staged + place * ROW_PITCH + (lane_index() & 7) * 16, 4) for place in places]
    wait_for_inputs()  # until then `rows` may be memory that the previous kernel uses
    for i in gl.static_range(len(places)):
        row = band * BAND_HEIGHT + strip * STRIP_ROWS + (places[i] & 7) * 2 + (places[i] >> 3)
        store_global(rows + (row * K + block * BLOCK_DEPTH + (lane_index() & 7) * 8), granules[i], True)
    keep_shared(shared)


def unpacked_rows(blocks: Blocks) -> torch.Tensor:
    """Exactly the BF16 `[n, k]` that the blocks were made from."""
    bands, depth, words = blocks.words.shape
    rows = blocks.words.new_empty(bands * BAND_HEIGHT.value, depth * BLOCK_DEPTH.value, dtype=torch.bfloat16)
    _unpack_kernel[depth, bands](blocks, rows, rows.shape[1], 4 * words, num_warps=4, **LAUNCH_OPTIONS)
    return rows
