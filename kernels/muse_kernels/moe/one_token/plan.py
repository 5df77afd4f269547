"""What the kernel for one token knows at compile time, its buffers, and each CTA's list of N tiles."""

from typing import NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import BARRIER_BYTES
from muse_kernels.hopper.shared_layout import SharedLayout
from muse_kernels.hopper.threads import asm_volatile, ballot, bfind, lane_index, popc
from muse_kernels.moe.layout import BASES_BYTES, TILE_N, UNIT_K, StreamMatrices, WeightFormat, n_tile_bytes, unit_bytes
from muse_kernels.moe.problem import BANK_EXPERTS, Activation, Routes
from muse_kernels.moe.stream.routes import expert_of_lane, is_local_route
from muse_kernels.moe.stream.weights import StreamExperts

ONE_TOKEN_WARPS = gl.constexpr(16)
MULTIPLYING_CTAS = gl.constexpr(128)  # one more finishes the token
WARP_SUMS_BYTES = gl.constexpr(4 * TILE_N)
H200_BYTES_PER_NS = 4600  # the rate that its memory sustains


class MatrixPlan(NamedTuple):
    n_tiles: gl.constexpr
    n_tile_bytes: gl.constexpr
    units: gl.constexpr  # in each N tile
    turns: gl.constexpr  # In a turn each warp takes one unit. In an N tile's last turn, some may have none.


class OneTokenPlan(NamedTuple):
    hidden: gl.constexpr
    inner: gl.constexpr
    up_rows: gl.constexpr
    experts: gl.constexpr
    banks: gl.constexpr
    top_k: gl.constexpr
    norm_width: gl.constexpr
    form: WeightFormat
    unit_bytes: gl.constexpr
    up: MatrixPlan
    down: MatrixPlan
    has_empty_turns: gl.constexpr
    most_n_tiles: gl.constexpr  # the most that one CTA can be dealt
    activation: Activation
    are_routes_ready: gl.constexpr  # the routes can be read before the previous kernel has finished
    turn_ns: gl.constexpr  # the time in which memory delivers a turn's units to every CTA
    slots: gl.constexpr  # in each warp's ring
    slot_bytes: gl.constexpr  # a unit and its N tile's bases
    # Offsets in shared memory, which starts with the rings.
    sums: gl.constexpr  # [N tiles, warps, rows]
    barriers: gl.constexpr  # one for each slot
    arrivals: gl.constexpr  # for each N tile, the warps that have stored their sums
    shared_bytes: gl.constexpr


class OneTokenBuffers(NamedTuple):
    """`h` and `y` are mailboxes of 16-bit pairs, with a row for each of the token's local experts."""

    x: torch.Tensor
    routes: Routes
    gate_up: StreamMatrices
    down: StreamMatrices
    gain: torch.Tensor
    h: torch.Tensor
    y: torch.Tensor
    out: torch.Tensor


class CtaNTiles(NamedTuple):
    """The CTAs take in turn all the experts' gate-and-up N tiles, and then their down ones. Lane i has the i-th."""

    ups: gl.tensor  # how many of the CTA's N tiles are of the gate and up
    total: gl.tensor
    row: gl.tensor  # the expert's row in the mailboxes
    expert: gl.tensor
    in_matrix: gl.tensor  # the N tile's number in the expert's matrix


def _matrix_plan(n: int, k: int, scale_bytes: int) -> MatrixPlan:
    units = triton.cdiv(k, UNIT_K.value)
    size = n_tile_bytes(units * UNIT_K.value, scale_bytes)
    return MatrixPlan(n // TILE_N.value, size, units, triton.cdiv(units, ONE_TOKEN_WARPS.value))


def most_n_tiles(weights: StreamExperts, top_k: int) -> int:
    return triton.cdiv(top_k * (weights.up_rows + len(weights.norm.gain)) // TILE_N.value, MULTIPLYING_CTAS.value)


def plan_one_token(weights: StreamExperts, top_k: int, are_routes_ready: bool) -> OneTokenPlan:
    hidden = len(weights.norm.gain)
    inner = weights.inner
    experts = len(weights.down.packed)
    warps = ONE_TOKEN_WARPS.value
    bytes_of_unit = unit_bytes(weights.form.scale_bytes)
    n_tiles = most_n_tiles(weights, top_k)
    up = _matrix_plan(weights.up_rows, hidden, weights.form.scale_bytes)
    down = _matrix_plan(hidden, inner, weights.form.scale_bytes)
    units = up.n_tiles * up.units + down.n_tiles * down.units
    turns = up.n_tiles * up.turns + down.n_tiles * down.turns
    slots = 4 if are_routes_ready else 2  # two more hold what arrives while x is awaited
    slot_bytes = bytes_of_unit + BASES_BYTES.value
    smem = SharedLayout(
        rings=warps * slots * slot_bytes,
        sums=n_tiles * warps * WARP_SUMS_BYTES,
        barriers=warps * slots * BARRIER_BYTES,
        arrivals=4 * n_tiles,
    )
    return OneTokenPlan(
        hidden=hidden,
        inner=inner,
        up_rows=weights.up_rows,
        experts=experts,
        banks=triton.cdiv(experts, BANK_EXPERTS.value),
        top_k=top_k,
        norm_width=weights.norm.width,
        form=weights.form,
        unit_bytes=bytes_of_unit,
        up=up,
        down=down,
        has_empty_turns=units < warps * turns,
        most_n_tiles=n_tiles,
        activation=weights.activation,
        are_routes_ready=are_routes_ready,
        turn_ns=MULTIPLYING_CTAS.value * bytes_of_unit * units // turns // H200_BYTES_PER_NS,
        slots=slots,
        slot_bytes=slot_bytes,
        sums=smem["sums"],
        barriers=smem["barriers"],
        arrivals=smem["arrivals"],
        shared_bytes=smem.size,
    )


@gluon.jit
def local_routes(ids: gl.tensor, plan: OneTokenPlan) -> gl.tensor:
    """Returns a mask of the token's local routes. A bit is an expert or a slot, as a lane of `TokenRoutes` is."""
    if plan.banks == 1:
        bit = gl.where(ids.to(gl.uint32) < plan.experts, 1 << (ids & 31), 0)
        mask = asm_volatile("redux.sync.or.b32 $0, $1, -1;", ",r", (bit,))
    else:
        mask = ballot(is_local_route(ids, plan.experts))
    return mask


@gluon.jit
def first_expert(mask: gl.tensor, ids: gl.tensor, plan: OneTokenPlan) -> gl.tensor:
    return expert_of_lane(bfind(mask & -mask), ids, plan.banks)


@gluon.jit
def _n_tiles_dealt(n_tiles: gl.tensor) -> gl.tensor:
    """Counts how many of the first `n_tiles` N tiles go to this CTA."""
    return ((n_tiles + (MULTIPLYING_CTAS - 1) - gl.program_id(0)).to(gl.uint32) // MULTIPLYING_CTAS).to(gl.int32)


@gluon.jit
def cta_n_tiles(mask: gl.tensor, ids: gl.tensor, plan: OneTokenPlan) -> CtaNTiles:
    all_up_n_tiles = popc(mask) * plan.up.n_tiles
    number = gl.program_id(0) + lane_index() * MULTIPLYING_CTAS
    ups = _n_tiles_dealt(all_up_n_tiles)
    total = _n_tiles_dealt(all_up_n_tiles + popc(mask) * plan.down.n_tiles)
    is_down = number >= all_up_n_tiles
    number = gl.where(is_down, number - all_up_n_tiles, number).to(gl.uint32)
    row = gl.where(is_down, number // plan.down.n_tiles, number // plan.up.n_tiles).to(gl.int32)
    in_matrix = number.to(gl.int32) - row * gl.where(is_down, plan.down.n_tiles, plan.up.n_tiles)
    for dropped in gl.static_range(plan.top_k - 1):  # leaves the route of this lane's row as the mask's lowest bit
        mask &= mask - (dropped < row).to(gl.int32)
    return CtaNTiles(ups, total, row, first_expert(mask, ids, plan), in_matrix)


@gluon.jit
def has_unit(unit: gl.tensor, is_down: gl.tensor, plan: OneTokenPlan) -> gl.tensor:
    return unit < gl.where(is_down, plan.down.units, plan.up.units) if plan.has_empty_turns else gl.to_tensor(True)
