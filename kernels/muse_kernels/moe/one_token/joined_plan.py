"""What the kernel that joins a token's routes knows at compile time, and the turns that each warp takes."""

from typing import NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.barriers import BARRIER_BYTES
from muse_kernels.hopper.compile_time import rounded_up
from muse_kernels.hopper.shared_layout import SharedLayout
from muse_kernels.hopper.threads import ballot, bfind, lane_index, popc
from muse_kernels.moe.layout import BASES_BYTES, TILE_N, UNIT_K, StreamMatrices, WeightFormat, unit_bytes
from muse_kernels.moe.one_token.plan import ONE_TOKEN_WARPS, WARP_SUMS_BYTES
from muse_kernels.moe.problem import Activation, Routes
from muse_kernels.moe.stream.weights import StreamExperts

MOST_TURNS = 32  # one to a lane


class JoinedPlan(NamedTuple):
    hidden: gl.constexpr
    padded_hidden: gl.constexpr
    inner: gl.constexpr
    lead: gl.constexpr
    up_rows: gl.constexpr
    experts: gl.constexpr
    top_k: gl.constexpr
    form: WeightFormat
    unit_bytes: gl.constexpr
    activation: Activation
    ctas: gl.constexpr
    up_n_tiles: gl.constexpr  # of an expert, without the lead
    up_turns: gl.constexpr  # of an N tile
    most_n_tiles: gl.constexpr  # of a CTA
    most_turns: gl.constexpr
    slots: gl.constexpr  # of each warp's ring
    slot_bytes: gl.constexpr
    # Offsets in shared memory, as in `OneTokenPlan`.
    sums: gl.constexpr
    barriers: gl.constexpr
    arrivals: gl.constexpr
    shared_bytes: gl.constexpr


class JoinedBuffers(NamedTuple):
    x: torch.Tensor  # as words
    routes: Routes
    gate_up: StreamMatrices
    down: StreamMatrices
    h: torch.Tensor  # a mailbox of 16-bit pairs with a row for each local route, and then the count of its readers
    out: torch.Tensor


class Turns(NamedTuple):
    """Lane i has this warp's unit in the CTA's turn i."""

    count: gl.tensor
    ups: gl.tensor  # how many of them are of the gate and up, which come first
    existing: gl.tensor  # a bit for each in which this warp has a unit
    last: gl.tensor  # and for each that ends an N tile
    row: gl.tensor  # the route's place among the local ones
    slot: gl.tensor  # and among all the token's
    n_tile: gl.tensor
    unit: gl.tensor


def plan_joined(weights: StreamExperts, top_k: int, ctas: int, slots: int) -> JoinedPlan:
    hidden, inner, warps = len(weights.norm.gain), weights.inner, ONE_TOKEN_WARPS.value
    up_n_tiles = weights.up_rows // inner * (inner - weights.lead) // TILE_N.value
    ups, downs = triton.cdiv(top_k * up_n_tiles, ctas), triton.cdiv(hidden // TILE_N.value, ctas)
    up_turns, down_turns = (triton.cdiv(k, warps * UNIT_K.value) for k in (hidden, top_k * inner))
    slot_bytes = unit_bytes(weights.form.scale_bytes) + BASES_BYTES.value
    layout = SharedLayout(
        rings=warps * slots * slot_bytes,
        sums=(ups + downs) * warps * WARP_SUMS_BYTES.value,
        barriers=warps * slots * BARRIER_BYTES.value,
        arrivals=4 * (ups + downs),
    )
    return JoinedPlan(
        hidden=hidden,
        padded_hidden=rounded_up(hidden, UNIT_K.value),
        inner=inner,
        lead=weights.lead,
        up_rows=weights.up_rows,
        experts=len(weights.down.packed),
        top_k=top_k,
        form=weights.form,
        unit_bytes=unit_bytes(weights.form.scale_bytes),
        activation=weights.activation,
        ctas=ctas,
        up_n_tiles=up_n_tiles,
        up_turns=up_turns,
        most_n_tiles=ups + downs,
        most_turns=ups * up_turns + downs * down_turns,
        slots=slots,
        slot_bytes=slot_bytes,
        sums=layout["sums"],
        barriers=layout["barriers"],
        arrivals=layout["arrivals"],
        shared_bytes=layout.size,
    )


@gluon.jit
def _quotient(dividend: gl.tensor, divisor: gl.tensor) -> gl.tensor:
    """Divides two numbers that are not negative. An unsigned division is the quicker."""
    return (dividend.to(gl.uint32) // gl.to_tensor(divisor).to(gl.uint32)).to(gl.int32)


@gluon.jit
def warp_turns(ids: gl.tensor, warp: gl.tensor, plan: JoinedPlan) -> Turns:
    """The output's N tiles are dealt from the last CTA on, as the first CTAs have the most of the others."""
    UP_UNITS: gl.constexpr = plan.padded_hidden // UNIT_K
    DOWN_UNITS: gl.constexpr = plan.inner // UNIT_K  # of one route
    local = ballot((lane_index() < plan.top_k) & (ids >= 0) & (ids < plan.experts))
    routes, cta, turn = popc(local), gl.program_id(0), lane_index()
    ups = _quotient(routes * plan.up_n_tiles + (plan.ctas - 1 - cta), plan.ctas) * plan.up_turns
    down_turns = gl.maximum(_quotient(routes * DOWN_UNITS + (ONE_TOKEN_WARPS - 1), ONE_TOKEN_WARPS), 1)
    count = ups + _quotient(plan.hidden // TILE_N + cta, plan.ctas) * down_turns

    is_down = turn >= ups
    turn, n_tile_turns = gl.where(is_down, turn - ups, turn), gl.where(is_down, down_turns, plan.up_turns)
    earlier = _quotient(turn, n_tile_turns)
    turn -= earlier * n_tile_turns
    number, unit = earlier * plan.ctas + gl.where(is_down, plan.ctas - 1 - cta, cta), turn * ONE_TOKEN_WARPS + warp
    row = gl.where(is_down, _quotient(unit, DOWN_UNITS), _quotient(number, plan.up_n_tiles))
    for dropped in gl.static_range(plan.top_k - 1):
        local &= local - (dropped < row).to(gl.int32)
    return Turns(
        count=count,
        ups=ups,
        existing=ballot((lane_index() < count) & gl.where(is_down, row < routes, unit < UP_UNITS)),
        last=ballot(turn == n_tile_turns - 1),
        row=row,
        slot=bfind(local & -local),
        n_tile=gl.where(is_down, number, number - row * plan.up_n_tiles + (plan.up_rows // TILE_N - plan.up_n_tiles)),
        unit=gl.where(is_down, unit - row * DOWN_UNITS, unit),
    )
