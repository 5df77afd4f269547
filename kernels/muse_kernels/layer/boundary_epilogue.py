"""The step between two blocks, as the epilogue of the projection that ends the first. A thread has 16 channels."""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.mailbox import collect_words
from muse_kernels.hopper.memory import load_global, prefetch_l2_bulk, store_global
from muse_kernels.hopper.numbers import pack_bf16, sum_of_squares, unpack_bf16
from muse_kernels.hopper.reductions import cta_reduce_sum
from muse_kernels.hopper.threads import as_float, as_word, thread_index
from muse_kernels.layer.boundary import BRANCH_EPSILON, STREAM_EPSILON, Boundary
from muse_kernels.projections.skinny.kernel import Epilogue

EPILOGUE_HIDDEN = gl.constexpr(8192)
PIECE = gl.constexpr(2048)  # channels, of which each thread has four
ROW_PIECES = gl.constexpr(EPILOGUE_HIDDEN // PIECE)


class BoundaryBuffers(NamedTuple):
    stream: torch.Tensor
    weights: Boundary
    next_input: torch.Tensor
    next_stream: torch.Tensor


@gluon.jit
def _boundary_begin(
    token: gl.tensor, _rows: gl.tensor, _scratch: gl.tensor, buffers: BoundaryBuffers, _ROWS: gl.constexpr
) -> None:
    is_first = thread_index() & 127 == 0
    prefetch_l2_bulk(buffers.stream + token * EPILOGUE_HIDDEN, 4 * EPILOGUE_HIDDEN, is_first)
    for i in gl.static_range(len(buffers.weights)):
        size = EPILOGUE_HIDDEN * buffers.weights[i].dtype.element_ty.primitive_bitwidth // 8  # type: ignore[attr-defined]
        prefetch_l2_bulk(buffers.weights[i], size, is_first & (token == 0))


@gluon.jit
def _load_thread_words(row: gl.tensor, guard: gl.tensor, PIECES: gl.constexpr) -> gl.tuple:
    """Loads this thread's four channels of each of a row's first `PIECES`, as words."""
    WORDS: gl.constexpr = row.dtype.element_ty.primitive_bitwidth // 8  # of four channels
    first_channel = row + 4 * thread_index()
    pieces = [
        load_global(first_channel + piece * PIECE, guard, [0 for _ in indices(WORDS)]) for piece in indices(PIECES)
    ]
    return [pieces[i // WORDS][i % WORDS] for i in indices(WORDS * PIECES)]


@gluon.jit
def _boundary_weights(guard: gl.tensor, buffers: BoundaryBuffers, WIDTH: gl.constexpr) -> Boundary:
    FILLED: gl.constexpr = (WIDTH + PIECE - 1) // PIECE
    return Boundary(
        post_norm=_load_thread_words(buffers.weights.post_norm, guard, FILLED),
        alpha=_load_thread_words(buffers.weights.alpha, guard, ROW_PIECES),
        beta=_load_thread_words(buffers.weights.beta, guard, FILLED),
        pre_norm=_load_thread_words(buffers.weights.pre_norm, guard, ROW_PIECES),
    )


@gluon.jit
def _with_gains(values: gl.tuple, norm_words: gl.tuple) -> gl.tuple:
    weights = unpack_bf16(norm_words)
    return [values[i] + values[i] * weights[i] for i in indices(len(values))]


@gluon.jit
def _collect_branch(row: gl.tensor, WIDTH: gl.constexpr, PIECES: gl.constexpr) -> gl.tuple:
    slots = [row + 2 * thread_index() + piece * (PIECE // 2) for piece in indices(PIECES)]
    wanted = [piece * PIECE + 4 * thread_index() < WIDTH for piece in indices(PIECES)]
    words = collect_words(slots, wanted, [2 for _ in slots])
    return unpack_bf16([words[i // 2][i % 2] for i in indices(2 * PIECES)])


@gluon.jit
def _boundary_finish(
    token: gl.tensor, row: gl.tensor, scratch: gl.tensor, held: Boundary, buffers: BoundaryBuffers, WIDTH: gl.constexpr
) -> None:
    """Takes the whole step for one token. A narrow branch counts as padded with zeros."""
    gl.static_assert(4 * 32 * gl.num_warps() == PIECE and WIDTH <= EPILOGUE_HIDDEN)
    stream = _load_thread_words(buffers.stream + token * EPILOGUE_HIDDEN, True, ROW_PIECES)
    update = _with_gains(_collect_branch(row, WIDTH, len(held.beta) // 4), held.post_norm)
    carried = [as_float(held.alpha[i]) * as_float(stream[i]) for i in indices(len(stream))]
    added = [as_float(held.beta[i]) * update[i] for i in indices(len(update))]
    overlap = 0.0
    for i in gl.static_range(len(added)):
        overlap += carried[i] * added[i]

    # The new stream's norm follows from these four sums, so the CTA needs to meet only once.
    sums = cta_reduce_sum((sum_of_squares(update), sum_of_squares(carried), overlap, sum_of_squares(added)), scratch)
    share = gl.rsqrt(sums[0] * (1 / EPILOGUE_HIDDEN) + BRANCH_EPSILON)
    squares = gl.maximum(sums[1] + share * (2 * sums[2] + share * sums[3]), 0.0)
    factor = gl.rsqrt(squares * (1 / EPILOGUE_HIDDEN) + STREAM_EPSILON)
    mixed = [carried[i] + share * added[i] if i < len(added) else carried[i] for i in indices(len(stream))]
    normalised = _with_gains([value * factor for value in mixed], held.pre_norm)
    offset = token * EPILOGUE_HIDDEN + 4 * thread_index()
    for piece in gl.static_range(ROW_PIECES):
        words = [pack_bf16(normalised[4 * piece + i], normalised[4 * piece + i + 1]) for i in (0, 2)]
        store_global(buffers.next_input + offset + piece * PIECE, words, True)
        next_stream = buffers.next_stream + offset + piece * PIECE
        store_global(next_stream, [as_word(mixed[4 * piece + i]) for i in indices(4)], True)


def suits_epilogue(weights: Boundary) -> bool:
    return weights.post_norm.dtype == weights.pre_norm.dtype == torch.bfloat16


def boundary_epilogue(stream: torch.Tensor, weights: Boundary) -> tuple[Epilogue, torch.Tensor, torch.Tensor]:
    """Returns the epilogue, and the tensors that it will fill: the next block's BF16 input and the new FP32 stream."""
    buffers = BoundaryBuffers(
        stream, weights, next_input=torch.empty_like(stream, dtype=torch.bfloat16), next_stream=torch.empty_like(stream)
    )
    epilogue = Epilogue(begin=_boundary_begin, load=_boundary_weights, finish=_boundary_finish, arguments=buffers)
    return epilogue, buffers.next_input, buffers.next_stream
