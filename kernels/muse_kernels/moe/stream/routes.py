"""One token's routes: their experts, their weights, and their rows among those sorted by expert."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import padded
from muse_kernels.hopper.memory import PLAIN_LOAD, load_global
from muse_kernels.hopper.threads import as_float, asm_volatile, lane_index, lanes_below, shuffle, warp_reduce_sum
from muse_kernels.moe.problem import BANK_EXPERTS
from muse_kernels.moe.stream.banks import expert_place
from muse_kernels.moe.stream.masks import rank_in_expert
from muse_kernels.moe.stream.plan import StreamBuffers, StreamPlan
from muse_kernels.moe.stream.schedule import Schedule


class TokenRoutes(NamedTuple):
    """A lane stands for an expert where there is one bank, and else for one of the token's slots."""

    rank: gl.tensor  # the token's place among that expert's routes, or -1 if the lane has none of its routes
    first_route: gl.tensor  # of the expert
    routes: gl.tensor


@gluon.jit
def load_slots(slots: gl.tensor, SLOTS: gl.constexpr, OPCODE: gl.constexpr = PLAIN_LOAD) -> gl.tensor:
    """Loads a token's ids or weights, repeated every `padded(SLOTS)` lanes. Spare lanes get -1, which is no expert."""
    slot = lane_index() & padded(SLOTS) - 1
    return load_global(slots + slot, slot < SLOTS, (-1,), OPCODE)[0]


@gluon.constexpr_function
def _lane_bits(slots: int) -> int:
    return (slots - 1).bit_length()


@gluon.jit
def route_weight(expert: gl.tensor, ids: gl.tensor, weights: gl.tensor, SLOTS: gl.constexpr) -> gl.tensor:
    """An expert that a token names twice has one row, which takes both weights."""
    return warp_reduce_sum(gl.where((ids == expert) & (expert >= 0), as_float(weights), 0.0), _lane_bits(SLOTS))


@gluon.jit
def is_local_route(ids: gl.tensor, EXPERTS: gl.constexpr) -> gl.tensor:
    """Returns whether this lane's id is a local expert. Of several lanes with the same id, only the first counts."""
    is_first = lanes_below(asm_volatile("match.any.sync.b32 $0, $1, -1;", ",r", (ids,))) == 0
    return is_first & (ids >= 0) & (ids < EXPERTS)


@gluon.jit
def token_routes(token: gl.tensor, schedule: Schedule, buffers: StreamBuffers, plan: StreamPlan) -> TokenRoutes:
    if plan.banks == 1:
        lane_route = TokenRoutes(rank_in_expert(token, lane_index(), plan), schedule.first_route, schedule.routes)
    else:
        ids = load_slots(buffers.routes.ids + token * plan.top_k, plan.top_k)
        is_route = is_local_route(ids, plan.experts)
        expert = gl.where(is_route, ids, 0)
        routes, first_route = expert_place(expert, plan)
        first_route += shuffle(schedule.first_route, expert // BANK_EXPERTS)
        lane_route = TokenRoutes(gl.where(is_route, rank_in_expert(token, expert, plan), -1), first_route, routes)
    return lane_route


@gluon.jit
def expert_of_lane(lane: gl.tensor, ids: gl.tensor, BANKS: gl.constexpr) -> gl.tensor:
    """Returns the expert that a lane of `TokenRoutes` stands for. Lane -1 gives -1, which is no expert."""
    return lane if BANKS == 1 else gl.where(lane >= 0, shuffle(ids, lane), -1)
