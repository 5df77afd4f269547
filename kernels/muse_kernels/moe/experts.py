"""One GPU's routed experts, with their post-norm and weighted sum."""

import torch
import torch.nn.functional as F

from muse_kernels.hopper.compile_time import rounded_up
from muse_kernels.hopper.launch import INTERPRETED
from muse_kernels.moe.general import PlanarExperts, general_experts, prepare_planar_experts
from muse_kernels.moe.general_layout import CHUNK
from muse_kernels.moe.grouped.experts import grouped_experts
from muse_kernels.moe.one_token.kernel import one_token_experts, serves_one_token
from muse_kernels.moe.problem import PLAIN_SWIGLU, SCALE_BLOCK, TOP_K, Nvfp4Matrices, PostNorm, Routes, Swiglu, Widths
from muse_kernels.moe.stream.kernel import (
    MOST_STREAM_TOKENS,
    MOST_STREAM_TOP_K,
    StreamExperts,
    prepare_stream_experts,
    stream_experts,
    stream_widths,
)

PreparedExperts = StreamExperts | PlanarExperts


def _padded_matrices(matrices: Nvfp4Matrices, halves: int, n: int, k: int) -> Nvfp4Matrices:
    """To `halves` times `[n, k]`. The new codes are zero, and the new scales repeat the last, so as to pack as well."""
    codes, scales = (part.view(torch.uint8).unflatten(1, (halves, -1)) for part in matrices[:2])
    rows, blocks = scales.shape[2:]
    if (rows, blocks * SCALE_BLOCK.value) == (n, k):
        return matrices
    codes = F.pad(codes, (0, k // 2 - codes.shape[3], 0, n - rows))
    scales = scales[:, :, torch.arange(n, device=codes.device).clamp_max(rows - 1)]
    scales = scales[..., torch.arange(k // SCALE_BLOCK.value, device=codes.device).clamp_max(blocks - 1)]
    if (row_terms := matrices.row_terms) is not None:
        row_terms = F.pad(row_terms.unflatten(1, (halves, -1)), (0, 0, 0, n - rows)).flatten(1, 2)
    scales = scales.flatten(1, 2).view(matrices.scales.dtype)
    return matrices._replace(codes=codes.flatten(1, 2), scales=scales, row_terms=row_terms)


def _padded_experts(
    gate_up: Nvfp4Matrices, down: Nvfp4Matrices, norm: PostNorm, widths: Widths
) -> tuple[Nvfp4Matrices, Nvfp4Matrices, PostNorm]:
    inputs, inner, outputs = widths
    norm = norm._replace(gain=F.pad(norm.gain, (0, outputs - len(norm.gain))))
    return _padded_matrices(gate_up, 2, inner, inputs), _padded_matrices(down, 1, outputs, inner), norm


def prepare_experts(
    gate_up: Nvfp4Matrices,
    down: Nvfp4Matrices,
    post_norm: torch.Tensor | None,
    top_k: int = TOP_K.value,
    swiglu: Swiglu = PLAIN_SWIGLU,
) -> PreparedExperts:
    """Repacks the weights losslessly. `gate_up` has the gate's rows, then the up projection's."""
    assert (gate_up.row_terms is None) == (down.row_terms is None)
    norm = PostNorm(down.global_scales.new_ones(down.codes.shape[1]), 0)
    if post_norm is not None:
        norm = PostNorm(1 + post_norm.float(), len(post_norm))
    hidden, inner, streamed = len(norm.gain), gate_up.codes.shape[1] // 2, None
    if not INTERPRETED and top_k <= MOST_STREAM_TOP_K:
        streamed = prepare_stream_experts(*_padded_experts(gate_up, down, norm, stream_widths(hidden, inner)))
    planar_widths = Widths(*(rounded_up(width, 2 * CHUNK.value) for width in (hidden, inner, hidden)))
    prepared = streamed or prepare_planar_experts(*_padded_experts(gate_up, down, norm, planar_widths))
    return prepared._replace(swiglu=swiglu)


def routed_experts(
    x: torch.Tensor, routes: Routes, weights: PreparedExperts, are_routes_ready: bool = False
) -> torch.Tensor:
    """BF16 `x [tokens, hidden]` -> the weighted sum over each token's local routes.

    `are_routes_ready` promises that the ids are in memory before the previous kernel lets this one start.
    """
    if padding := len(weights.norm.gain) - x.shape[1]:
        return routed_experts(F.pad(x, (0, padding)), routes, weights)[:, :-padding].contiguous()
    if not isinstance(weights, StreamExperts):
        return general_experts(x, routes, weights)
    if serves_one_token(x, routes, weights):
        return one_token_experts(x, routes, weights, are_routes_ready=are_routes_ready)
    if len(x) <= MOST_STREAM_TOKENS:
        return stream_experts(x, routes, weights, are_routes_ready=are_routes_ready)
    return grouped_experts(x, routes, weights)
