"""What the streaming kernel knows at compile time, and the buffers that it works on."""

from typing import NamedTuple

import torch
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import padded
from muse_kernels.hopper.memory import MOST_SHARED_BYTES
from muse_kernels.moe.problem import Routes
from muse_kernels.moe.stream.layout import HEADER_BYTES, UNIT_DEPTH, StreamMatrices, unit_bytes

TOP_K = gl.constexpr(8)
WARPGROUPS = gl.constexpr(4)
CONSUMER_WARPS = gl.constexpr(16)
CONSUMERS = gl.constexpr(512)
TICKET_SLOTS = gl.constexpr(4)
CONSUMER_BARRIER, ROUTING_BARRIER = gl.constexpr(8), gl.constexpr(9)

# Words of the counters, each on a line of its own. After them, for each tile, how many
# gate-and-up items have finished each 256 of its activations.
NEXT_TICKET = gl.constexpr(0)
GATHERED = gl.constexpr(32)
DEPARTED = gl.constexpr(64)
FINISHED = gl.constexpr(96)
FINISHED_PER_TILE = gl.constexpr(16)


class StreamTiling(NamedTuple):
    tile: int  # the most routes that share one pass over an expert's weights
    up_bands: int  # of an item: 1, 2 or 4. Spare warpgroups split K, so items are shorter but read more activations.
    down_bands: int
    interleaved: bool = False  # all tiles advance together, so that a popular expert's tiles share weights in L2
    finish_routes: int = 2  # of a token, that the last step waits for at once
    burst: int = 2
    once: bool = True
    stages: int = 8
    least_width: int = 8


class StreamPlan(NamedTuple):
    hidden: gl.constexpr
    inner: gl.constexpr
    experts: gl.constexpr
    scale_bytes: gl.constexpr
    unit_bytes: gl.constexpr
    mask_words: gl.constexpr  # for each expert, a bit for each token
    tile: gl.constexpr
    up_bands: gl.constexpr
    down_bands: gl.constexpr
    interleaved: gl.constexpr
    finish_routes: gl.constexpr
    burst: gl.constexpr
    once: gl.constexpr
    stages: gl.constexpr
    least_width: gl.constexpr
    stage_bytes: gl.constexpr
    # Offsets in a stage, which starts with one unit for each warpgroup.
    headers: gl.constexpr
    activations: gl.constexpr
    # Offsets in shared memory, which starts with the stages.
    partial_sums: gl.constexpr
    masks: gl.constexpr
    stage_ring: gl.constexpr
    ticket_ring: gl.constexpr
    tickets: gl.constexpr
    stored_barriers: gl.constexpr
    gathered_barrier: gl.constexpr
    shared_bytes: gl.constexpr


class StreamBuffers(NamedTuple):
    """Routes are sorted by expert. A tile's activations are `[K / 8, routes, 8]`, as wgmma reads them."""

    x: torch.Tensor
    routes: Routes
    gate_up: StreamMatrices
    down: StreamMatrices
    gain: torch.Tensor
    tiled_x: torch.Tensor
    tiled_h: torch.Tensor
    y: torch.Tensor  # a mailbox of BF16 pairs, `[routes, hidden / 2]`
    counters: torch.Tensor
    out: torch.Tensor
    tokens: int


def plan_stream(
    tokens: int, hidden: int, inner: int, experts: int, scale_bytes: int, tiling: StreamTiling
) -> StreamPlan:
    k_parts, mask_words = WARPGROUPS.value // min(tiling.up_bands, tiling.down_bands), padded((tokens + 31) // 32)
    headers = WARPGROUPS.value * unit_bytes(scale_bytes)
    activations = headers + WARPGROUPS.value * HEADER_BYTES.value
    stage_bytes = activations + k_parts * UNIT_DEPTH.value * 2 * tiling.tile
    sizes = {
        # Also what the last stage's narrow tiles overread, and where the last step sums its squares.
        "partial_sums": max(
            1024, (CONSUMERS.value - CONSUMERS.value // k_parts) * 2 * max(tiling.least_width, tiling.tile)
        ),
        "masks": 128 * mask_words,
        "stage_ring": 128,
        "ticket_ring": 16 * TICKET_SLOTS.value,
        "tickets": 4 * TICKET_SLOTS.value,
        "stored_barriers": 8 * TICKET_SLOTS.value,
        "gathered_barrier": 8,
    }
    stages = min(tiling.stages, (MOST_SHARED_BYTES - 256 - sum(sizes.values())) // stage_bytes)
    offsets, end = {}, stages * stage_bytes
    for name, size in sizes.items():
        offsets[name], end = end, end + size
    return StreamPlan(
        *(hidden, inner, experts, scale_bytes, unit_bytes(scale_bytes), mask_words, *tiling._replace(stages=stages)),
        *(stage_bytes, headers, activations),
        **offsets,
        shared_bytes=end,
    )
