"""The schedule for more experts than a warp has lanes. They are cut into banks of 32, each ordered by `order_items`.

The queue has every bank's gate-and-up items, and then every bank's down items. A warp's schedule has a bank to a lane,
and each expert's place within its bank is in shared memory.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_shared, shared_base, store_shared
from muse_kernels.hopper.threads import (
    Registers,
    ballot,
    bar_sync,
    bfind,
    lane_index,
    no_unroll,
    shuffle,
    warp_prefix_sum,
)
from muse_kernels.moe.problem import BANK_EXPERTS
from muse_kernels.moe.stream.masks import count_routes
from muse_kernels.moe.stream.plan import CONSUMER_BARRIER, CONSUMER_THREADS, CONSUMER_WARPS, ROUTING_BARRIER, StreamPlan
from muse_kernels.moe.stream.schedule import (
    ItemOrder,
    Schedule,
    WorkItem,
    lay_end_to_end,
    order_items,
    packed_sizes,
    schedule_experts,
    work_item,
)

PRODUCER_THREADS = gl.constexpr(96)


class BankOrder(NamedTuple):
    first_up: gl.tensor  # the first work index of this lane's bank
    first_down: gl.tensor
    up_items: gl.tensor  # of all banks


@gluon.jit
def _order_bank(schedule: Schedule, bank: gl.tensor, plan: StreamPlan) -> ItemOrder:
    """Only the end of the queue needs short items."""
    return order_items(schedule, gl.where(bank == plan.banks - 1, plan.fine_experts, 0), plan)


@gluon.jit
def _describe_bank(bank: gl.tensor, plan: StreamPlan) -> None:
    expert = bank * BANK_EXPERTS + lane_index()
    schedule = schedule_experts(count_routes(expert, plan), plan)
    order = _order_bank(schedule, bank, plan)
    store_shared(shared_base() + plan.expert_places + 8 * expert, (schedule.routes, schedule.first_route), True)
    sizes = packed_sizes(schedule.routes, plan) + (schedule.first_route | schedule.first_tile << 16)
    totals = sizes, order.up_items, order.items - order.up_items, 0
    store_shared(shared_base() + plan.bank_totals + 16 * bank, totals, lane_index() == 31)


@gluon.jit
def describe_banks(warp: gl.tensor, plan: StreamPlan) -> None:
    """The consumers call this after `mark_routes`. A warp takes a bank at a time."""
    bar_sync(CONSUMER_BARRIER, CONSUMER_THREADS)
    for bank in range(warp, plan.banks, CONSUMER_WARPS):
        no_unroll()
        _describe_bank(bank, plan)


@gluon.jit
def _bank_totals(plan: StreamPlan) -> Registers:
    """Loads the packed sizes of this lane's bank, and its numbers of gate-and-up items and of down items."""
    totals = load_shared(shared_base() + plan.bank_totals + 16 * gl.minimum(lane_index(), plan.banks - 1), 4)
    return [gl.where(lane_index() < plan.banks, totals[i], 0) for i in indices(3)]


@gluon.jit
def expert_place(expert: gl.tensor, plan: StreamPlan) -> Registers:
    """Loads the number of the expert's routes, and the place of the first of them within its bank."""
    return load_shared(shared_base() + plan.expert_places + 8 * expert, 2)


@gluon.jit
def read_schedule(plan: StreamPlan) -> Schedule:
    """Returns the experts' schedule if they are one bank, and otherwise the banks'.

    Every warp of the CTA calls this.
    """
    bar_sync(ROUTING_BARRIER, CONSUMER_THREADS + PRODUCER_THREADS)
    if plan.banks == 1:
        schedule = schedule_experts(count_routes(lane_index(), plan), plan)
    else:
        sizes = _bank_totals(plan)[0]
        schedule = lay_end_to_end(sizes & 0xFFFF, sizes)
    return schedule


@gluon.jit
def order_banks(plan: StreamPlan) -> BankOrder:
    _, up_items, down_items = _bank_totals(plan)
    up_ends = warp_prefix_sum(up_items)
    all_up_items = shuffle(up_ends, 31)
    return BankOrder(up_ends - up_items, all_up_items + warp_prefix_sum(down_items) - down_items, all_up_items)


@gluon.jit
def banked_work_item(work_index: gl.tensor, banks: Schedule, order: BankOrder, plan: StreamPlan) -> WorkItem:
    """An index past the end falls to the last bank, and is as far past the end of that."""
    is_down = work_index >= order.up_items
    first = gl.where(is_down, order.first_down, order.first_up)
    bank = gl.minimum(bfind(ballot(first <= work_index)), plan.banks - 1)
    in_bank = schedule_experts(expert_place(bank * BANK_EXPERTS + lane_index(), plan)[0], plan)
    order_in_bank = _order_bank(in_bank, bank, plan)
    index_in_bank = work_index - shuffle(first, bank) + gl.where(is_down, order_in_bank.up_items, 0)
    first_route = shuffle(banks.first_route, bank)
    first_tile = shuffle(banks.first_tile, bank)
    among_all = Schedule(
        in_bank.routes, first_route + in_bank.first_route, first_tile + in_bank.first_tile, banks.tiles
    )
    return work_item(index_in_bank, among_all, order_in_bank, bank * BANK_EXPERTS, plan)
