"""The routed experts for any shape and any scales, in plain Triton.

Four overlapping launches: list each expert's routes, gate and up with the activation, down, and the
post-norm with the weighted sum. A GEMM program takes an N tile of one expert's rows and a tile of
that expert's routes, and finds which from the route counts, so the host never sees them.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from muse_kernels.hopper.compile_time import compile_time, padded, rounded_up
from muse_kernels.hopper.launch import grid_dependency_sync, launch_kernel
from muse_kernels.moe.activation import gated, squared_relu
from muse_kernels.moe.general_layout import (
    CHUNK,
    PLANE,
    PlanarMatrices,
    decode_plane,
    load_chunk_scales,
    pack_planar,
    planar_order,
)
from muse_kernels.moe.padding import padded_experts
from muse_kernels.moe.problem import (
    PLAIN_ACTIVATION,
    POST_NORM_EPSILON,
    SCALE_BLOCK,
    Activation,
    Matrices,
    PostNorm,
    Routes,
    Widths,
    rows_per_channel,
)


class PlanarExperts(NamedTuple):
    gate_up: PlanarMatrices
    down: PlanarMatrices
    norm: PostNorm
    activation: Activation = PLAIN_ACTIVATION

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the activations and the output."""
        return torch.float16 if self.down.scales.dtype == torch.float16 else torch.bfloat16


class ExpertTiling(NamedTuple):
    routes: int
    rows: int
    stages: int


def prepare_planar_experts(
    gate_up: Matrices, down: Matrices, norm: PostNorm, activation: Activation = PLAIN_ACTIVATION
) -> PlanarExperts:
    hidden, inner = (rounded_up(width, 2 * CHUNK.value) for width in (down.codes.shape[1], 2 * down.codes.shape[2]))
    gate_up, down = padded_experts(gate_up, down, Widths(hidden, inner, hidden))
    # Each gate row lies beside its up row, in the order in which the down projection reads them.
    channels = planar_order(inner, down.codes.device)
    halves = range(rows_per_channel(activation.kind))
    paired_rows = torch.stack([channels + half * inner for half in halves], dim=1).flatten()
    return PlanarExperts(
        gate_up=pack_planar(gate_up, paired_rows),
        down=pack_planar(down, torch.arange(hidden, device=down.codes.device)),
        norm=norm._replace(gain=F.pad(norm.gain, (0, hidden - len(norm.gain)))),
        activation=activation,
    )


@triton.jit(do_not_specialize=["routes"])
def _list_routes_kernel(
    x: tl.tensor,
    ids: tl.tensor,
    planar_x: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    routes: tl.tensor,
    EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> None:
    """One program for each expert lists its routes; one for each token puts its channels in planar order."""
    grid_dependency_sync()
    program = tl.program_id(0)
    if program < EXPERTS:
        count = 0
        for first in range(0, routes, 1024):
            route = first + tl.arange(0, 1024)
            is_ours = (tl.load(ids + route, route < routes, -1) == program).to(tl.int32)
            tl.store(lists + program * routes + count + tl.cumsum(is_ours) - 1, route, is_ours == 1)
            count += tl.sum(is_ours)
        tl.store(counts + program, count)
    else:
        at = tl.arange(0, padded(HIDDEN))
        row = (program - EXPERTS).to(tl.int64) * HIDDEN
        chunks = tl.load(x + row + at, at < HIDDEN).reshape(at.shape[0] // CHUNK, PLANE, SCALE_BLOCK)
        tl.store(planar_x + row + at, chunks.permute(0, 2, 1).reshape(at.shape), at < HIDDEN)


@triton.jit
def _find_tile(
    counts: tl.tensor, EXPERTS: tl.constexpr, ROUTES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's expert, and its range in that expert's list, which is empty for a spare program."""
    experts = tl.arange(0, padded(EXPERTS))
    count = tl.load(counts + experts, experts < EXPERTS, 0)
    tiles = tl.cdiv(count, ROUTES)
    is_before = tl.cumsum(tiles) <= tl.program_id(1)
    expert = tl.sum(is_before.to(tl.int32))
    first = (tl.program_id(1) - tl.sum(tl.where(is_before, tiles, 0))) * ROUTES
    return expert, first, tl.sum(tl.where(experts == expert, count, 0))


@triton.jit(do_not_specialize=["routes"])
def _expert_gemm_kernel(
    x: tl.tensor,
    matrices: PlanarMatrices,
    out: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    routes: tl.tensor,
    activation: Activation,
    EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ROUTES_PER_INPUT: tl.constexpr,
    IS_GATE_UP: tl.constexpr,
    ROWS: tl.constexpr,
    ROUTES: tl.constexpr,
) -> None:
    grid_dependency_sync()
    expert, first, count = _find_tile(counts, EXPERTS, ROUTES)
    if first >= count:
        return
    is_route = first + tl.arange(0, ROUTES) < count
    route = tl.load(lists + expert * routes + first + tl.arange(0, ROUTES), is_route, 0).to(tl.int64)
    inputs = x + (route // ROUTES_PER_INPUT * K)[None, :] + tl.arange(0, PLANE)[:, None]
    n_tile = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * PLANE + tl.arange(0, PLANE)
    first_pair = expert.to(tl.int64) * (K // (2 * CHUNK))
    words = matrices.words + expert.to(tl.int64) * (N * K // 4) + n_tile

    total = tl.zeros([ROWS, ROUTES], tl.float32)
    for step in range(K // (2 * CHUNK)):
        for word in tl.static_range(8):
            packed = tl.load(words + (8 * step + word) * N * PLANE)
            scales = load_chunk_scales(matrices, first_pair + step, word // 4, n_tile, N)
            for code in tl.static_range(4):
                plane = tl.load(inputs + (32 * step + 4 * word + code) * PLANE, is_route[None, :], 0.0)
                total = tl.dot(decode_plane(packed, scales, code), plane, total)

    result = total.T * tl.load(matrices.factors + expert)
    if matrices.row_terms is not None:
        terms = matrices.row_terms + 2 * (expert * N + tl.program_id(0) * ROWS + tl.arange(0, ROWS))
        result = result * tl.load(terms) + tl.load(terms + 1)
    if IS_GATE_UP and rows_per_channel(activation.kind) == 1:
        result = squared_relu(result)
    elif IS_GATE_UP:
        gate, up = result.reshape(ROUTES, ROWS // 2, 2).split()
        result = gated(gate, up, activation, tl.sigmoid)
    WIDTH: tl.constexpr = result.shape[1]
    column = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(out + route[:, None] * (N * WIDTH // ROWS) + column, result, is_route[:, None])


@triton.jit
def _combine_kernel(
    y: tl.tensor,
    routes: Routes,
    gain: tl.tensor,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    NORM_WIDTH: tl.constexpr,
) -> None:
    channel = tl.arange(0, padded(HIDDEN))
    slot = tl.arange(0, padded(TOP_K))
    gains = tl.load(gain + channel, channel < HIDDEN, 0.0)
    grid_dependency_sync()
    token = tl.program_id(0).to(tl.int64)
    route = token * TOP_K + slot
    expert = tl.load(routes.ids + route, slot < TOP_K, -1)
    is_local = (expert >= 0) & (expert < EXPERTS)
    z = tl.load(y + route[:, None] * HIDDEN + channel, is_local[:, None] & (channel < HIDDEN), 0.0) * gains
    factor = tl.load(routes.weights + route, is_local, 0.0)
    if NORM_WIDTH:
        factor *= tl.rsqrt(tl.sum(z * z, 1) / NORM_WIDTH + POST_NORM_EPSILON)
    tl.store(out + token * HIDDEN + channel, tl.sum(z * factor[:, None], 0), channel < HIDDEN)


def general_experts(x: torch.Tensor, routes: Routes, weights: PlanarExperts, tiling: ExpertTiling) -> torch.Tensor:
    tokens, hidden = x.shape
    top_k = routes.ids.shape[1]
    experts = len(weights.down.words)
    inner = weights.down.words.shape[1] * CHUNK.value
    count = tokens * top_k
    lists = routes.ids.new_empty(experts, count)
    counts = routes.ids.new_empty(experts)
    planar_x = torch.empty_like(x)
    h = x.new_empty(count, inner)
    y = x.new_empty(count, hidden)
    out = torch.empty_like(x)

    launch_kernel(
        _list_routes_kernel, (experts + tokens,), x, routes.ids, planar_x, lists, counts, count, experts, hidden
    )
    most_tiles = min(count, experts + count // tiling.routes)
    for source, matrices, target in ((planar_x, weights.gate_up, h), (h, weights.down, y)):
        n = matrices.words.shape[3]
        is_gate_up = target is h
        launch_kernel(
            _expert_gemm_kernel,
            (n // tiling.rows, most_tiles),
            *(source, matrices, target, lists, counts, count, compile_time(weights.activation)),
            *(experts, n, source.shape[1], top_k if is_gate_up else 1, is_gate_up, tiling.rows, tiling.routes),
            num_stages=tiling.stages,
        )
    launch_kernel(
        _combine_kernel,
        (tokens,),
        y,
        routes,
        weights.norm.gain,
        out,
        experts,
        top_k,
        hidden,
        weights.norm.width,
        num_warps=16,
    )
    return out
