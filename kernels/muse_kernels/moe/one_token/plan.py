"""What the kernel for one token knows at compile time, its buffers, and each CTA's list of N tiles."""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import BARRIER_BYTES
from muse_kernels.hopper.threads import asm_volatile, bfind, lane_index, popc
from muse_kernels.moe.problem import Routes, Swiglu
from muse_kernels.moe.stream.layout import BASES_BYTES, TILE_N, UNIT_K, StreamMatrices, n_tile_bytes, unit_bytes

ONE_TOKEN_WIDTH = gl.constexpr(4096)  # of an expert's input, its activations and its output
ONE_TOKEN_WARPS = gl.constexpr(16)
MULTIPLYING_CTAS = gl.constexpr(ONE_TOKEN_WIDTH // TILE_N)  # one more finishes the token
WARP_UNITS = gl.constexpr(ONE_TOKEN_WIDTH // UNIT_K // ONE_TOKEN_WARPS)  # of an N tile
ROW_WORDS = gl.constexpr(ONE_TOKEN_WIDTH // 2)
WARP_SUMS_BYTES = gl.constexpr(4 * TILE_N)
H200_BYTES_PER_NS = 4600  # that its memory sustains


class OneTokenPlan(NamedTuple):
    experts: gl.constexpr
    top_k: gl.constexpr
    norm_width: gl.constexpr
    scale_bytes: gl.constexpr
    unit_bytes: gl.constexpr
    n_tile_bytes: gl.constexpr
    swiglu: Swiglu
    are_routes_ready: gl.constexpr  # before the previous kernel has finished
    unit_ns: gl.constexpr  # in which memory delivers a unit to every warp
    slots: gl.constexpr  # of each warp's ring
    slot_bytes: gl.constexpr  # a unit and its N tile's bases
    # Offsets in shared memory, which starts with the rings.
    sums: gl.constexpr  # [N tiles, warps, rows]
    barriers: gl.constexpr  # one for each slot
    arrivals: gl.constexpr  # for each N tile, the warps that have stored their sums
    shared_bytes: gl.constexpr


class OneTokenBuffers(NamedTuple):
    """`h` and `y` are mailboxes of BF16 pairs, with a row for each of the token's local experts in rising order."""

    x: torch.Tensor
    routes: Routes
    gate_up: StreamMatrices
    down: StreamMatrices
    gain: torch.Tensor
    h: torch.Tensor
    y: torch.Tensor
    out: torch.Tensor


class CtaNTiles(NamedTuple):
    """Lane i has the CTA's i-th N tile: two of every expert's gate and up, and then one of every expert's down."""

    experts: gl.tensor  # how many the token has
    expert: gl.tensor
    in_matrix: gl.tensor  # the N tile's number there


def plan_one_token(
    experts: int, top_k: int, norm_width: int, scale_bytes: int, swiglu: Swiglu, are_routes_ready: bool
) -> OneTokenPlan:
    warps, slot_bytes = ONE_TOKEN_WARPS.value, unit_bytes(scale_bytes) + BASES_BYTES.value
    slots = 4 if are_routes_ready else 2  # two more hold what arrives while x is awaited
    sums = warps * slots * slot_bytes
    barriers = sums + 3 * top_k * warps * WARP_SUMS_BYTES.value
    arrivals = barriers + warps * slots * BARRIER_BYTES.value
    return OneTokenPlan(
        experts=experts,
        top_k=top_k,
        norm_width=norm_width,
        scale_bytes=scale_bytes,
        unit_bytes=unit_bytes(scale_bytes),
        n_tile_bytes=n_tile_bytes(ONE_TOKEN_WIDTH.value, scale_bytes),
        swiglu=swiglu,
        are_routes_ready=are_routes_ready,
        unit_ns=MULTIPLYING_CTAS.value * warps * unit_bytes(scale_bytes) // H200_BYTES_PER_NS,
        slots=slots,
        slot_bytes=slot_bytes,
        sums=sums,
        barriers=barriers,
        arrivals=arrivals,
        shared_bytes=arrivals + 4 * 3 * top_k,
    )


@gluon.jit
def local_experts(ids: gl.tensor, plan: OneTokenPlan) -> gl.tensor:
    """A bit for each, from the token's slots."""
    bit = gl.where(ids.to(gl.uint32) < plan.experts, 1 << (ids & 31), 0)
    return asm_volatile("redux.sync.or.b32 $0, $1, -1;", ",r", (bit,))


@gluon.jit
def cta_n_tiles(mask: gl.tensor, plan: OneTokenPlan) -> CtaNTiles:
    experts, lane = popc(mask), lane_index()
    is_down = lane >= 2 * experts
    earlier = gl.where(is_down, lane - 2 * experts, lane >> 1)
    for dropped in gl.static_range(plan.top_k - 1):
        mask &= mask - (dropped < earlier).to(gl.int32)
    n_tile = gl.where(is_down, gl.program_id(0), 2 * gl.program_id(0) + (lane & 1))
    return CtaNTiles(experts, bfind(mask & -mask), n_tile)
