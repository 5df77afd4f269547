"""The step between two blocks, as the epilogue of the projection that ends the first. A thread has 16 channels."""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import collect_words, load_floats, load_global, prefetch_l2_bulk, store_global
from muse_kernels.hopper.numbers import pack_bf16, sum_of_squares, unpack_bf16
from muse_kernels.hopper.reductions import cta_reduce_sum
from muse_kernels.hopper.threads import as_word, lane_index, thread_index
from muse_kernels.layer.boundary import BRANCH_EPSILON, STREAM_EPSILON, Boundary
from muse_kernels.projections.skinny.kernel import Epilogue

EPILOGUE_HIDDEN = gl.constexpr(8192)
PIECE = gl.constexpr(2048)  # channels, of which each thread has four


class BoundaryBuffers(NamedTuple):
    stream: torch.Tensor
    weights: Boundary
    next_input: torch.Tensor
    next_stream: torch.Tensor


@gluon.jit
def _boundary_begin(token: gl.tensor, _rows: gl.tensor, buffers: BoundaryBuffers, _ROWS: gl.constexpr) -> None:
    prefetch_l2_bulk(buffers.stream + token * EPILOGUE_HIDDEN, 4 * EPILOGUE_HIDDEN, lane_index() == 0)
    for i in gl.static_range(len(buffers.weights)):
        size = EPILOGUE_HIDDEN * buffers.weights[i].dtype.element_ty.primitive_bitwidth // 8  # type: ignore[attr-defined]
        prefetch_l2_bulk(buffers.weights[i], size, (lane_index() == 0) & (token == 0))


@gluon.jit
def _own_channels(row: gl.tensor, PIECES: gl.constexpr) -> gl.tuple:
    pieces = [load_floats(row + piece * PIECE + 4 * thread_index(), 4) for piece in indices(PIECES)]
    return [pieces[i // 4][i % 4] for i in indices(4 * PIECES)]


@gluon.jit
def _own_norm_words(norm: gl.tensor, PIECES: gl.constexpr) -> gl.tuple:
    pieces = [load_global(norm + piece * PIECE + 4 * thread_index(), True, (0, 0)) for piece in indices(PIECES)]
    return [pieces[i // 2][i % 2] for i in indices(2 * PIECES)]


@gluon.jit
def _with_gains(values: gl.tuple, norm_words: gl.tuple) -> gl.tuple:
    weights = unpack_bf16(norm_words)
    return [values[i] + values[i] * weights[i] for i in indices(len(values))]


@gluon.jit
def _collect_branch(row: gl.tensor, WIDTH: gl.constexpr, PIECES: gl.constexpr) -> gl.tuple:
    channels = [piece * PIECE + 4 * thread_index() for piece in indices(PIECES)]
    words = collect_words([row + (at >> 1) for at in channels], [at < WIDTH for at in channels], [2 for _ in channels])
    return unpack_bf16([words[i // 2][i % 2] for i in indices(2 * PIECES)])


@gluon.jit
def _boundary_finish(
    token: gl.tensor, row: gl.tensor, scratch: gl.tensor, buffers: BoundaryBuffers, WIDTH: gl.constexpr
) -> None:
    """A narrow branch counts as padded with zeros."""
    gl.static_assert(4 * 32 * gl.num_warps() == PIECE and WIDTH <= EPILOGUE_HIDDEN)
    PIECES: gl.constexpr = EPILOGUE_HIDDEN // PIECE
    FILLED: gl.constexpr = (WIDTH + PIECE - 1) // PIECE
    start, weights = token * EPILOGUE_HIDDEN, buffers.weights
    stream, alpha = _own_channels(buffers.stream + start, PIECES), _own_channels(weights.alpha, PIECES)
    post_norm, pre_norm = _own_norm_words(weights.post_norm, FILLED), _own_norm_words(weights.pre_norm, PIECES)
    beta, carried = _own_channels(weights.beta, FILLED), [alpha[i] * stream[i] for i in indices(4 * PIECES)]
    update = _with_gains(_collect_branch(row, WIDTH, FILLED), post_norm)
    added, overlap = [beta[i] * update[i] for i in indices(4 * FILLED)], 0.0
    for i in gl.static_range(len(added)):
        overlap += carried[i] * added[i]

    # The new stream's norm follows from these four sums, so the CTA needs to meet only once.
    sums = cta_reduce_sum((sum_of_squares(update), sum_of_squares(carried), overlap, sum_of_squares(added)), scratch)
    share = gl.rsqrt(sums[0] * (1 / EPILOGUE_HIDDEN) + BRANCH_EPSILON)
    squares = gl.maximum(sums[1] + share * (2 * sums[2] + share * sums[3]), 0.0)
    factor = gl.rsqrt(squares * (1 / EPILOGUE_HIDDEN) + STREAM_EPSILON)
    mixed = [carried[i] + share * added[i] if i < len(added) else carried[i] for i in indices(4 * PIECES)]
    normalised = _with_gains([value * factor for value in mixed], pre_norm)
    for piece in gl.static_range(PIECES):
        at = start + piece * PIECE + 4 * thread_index()
        words = [pack_bf16(normalised[4 * piece + i], normalised[4 * piece + i + 1]) for i in (0, 2)]
        store_global(buffers.next_input + at, words, True)
        store_global(buffers.next_stream + at, [as_word(mixed[4 * piece + i]) for i in indices(4)], True)


def suits_epilogue(weights: Boundary) -> bool:
    return weights.post_norm.dtype == weights.pre_norm.dtype == torch.bfloat16


def boundary_epilogue(stream: torch.Tensor, weights: Boundary) -> tuple[Epilogue, torch.Tensor, torch.Tensor]:
    """And the tensors that it will fill: the next block's BF16 input and the new FP32 stream."""
    buffers = BoundaryBuffers(
        stream, weights, next_input=torch.empty_like(stream, dtype=torch.bfloat16), next_stream=torch.empty_like(stream)
    )
    epilogue = Epilogue(begin=_boundary_begin, finish=_boundary_finish, arguments=buffers)
    return epilogue, buffers.next_input, buffers.next_stream
