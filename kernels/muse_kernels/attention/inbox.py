"""Where a request's CTAs are one cluster, their parts meet in its shared memory, which is quicker than a mailbox.

A row is one head of one token. Each CTA owns consecutive rows of the request, and its inbox has every CTA's part of
each. The inbox's barrier comes first.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.parts import LSE_AT, ROW_PART_PITCH, STORED_PART_BYTES, Sums, merged
from muse_kernels.attention.splits import Q_HEADS, SplitPlan, split_index
from muse_kernels.hopper.barriers import mbarrier_wait
from muse_kernels.hopper.clusters import open_inbox_barrier, st_async
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_shared, store_shared
from muse_kernels.hopper.numbers import unpack_fp16
from muse_kernels.hopper.threads import Registers, as_float, lane_index

INBOX_PARTS_AT = gl.constexpr(16)


@gluon.constexpr_function
def most_owned_rows(q_len: int, splits: int) -> int:
    return triton.cdiv(q_len * Q_HEADS.value, splits)


def inbox_bytes(plan: SplitPlan) -> int:
    return INBOX_PARTS_AT.value + most_owned_rows(plan.q_len, plan.splits) * plan.splits * ROW_PART_PITCH.value


@gluon.jit
def owned_rows(plan: SplitPlan) -> tuple[gl.tensor, gl.tensor]:
    """Returns the first of the request's rows that this CTA owns, and their number."""
    MOST: gl.constexpr = most_owned_rows(plan.q_len, plan.splits)
    first = split_index(plan) * MOST
    return first, gl.maximum(gl.minimum(plan.q_len * Q_HEADS - first, MOST), 0)


@gluon.jit
def open_parts_inbox(inbox: gl.tensor, plan: SplitPlan) -> None:
    """Every thread of the cluster must then call `cluster_arrive`, and `cluster_wait` before it sends."""
    open_inbox_barrier(inbox, owned_rows(plan)[1] * ((plan.splits - 1) * STORED_PART_BYTES))


@gluon.jit
def _inbox_part(inbox: gl.tensor, owned_row: gl.tensor, split: gl.tensor, plan: SplitPlan) -> gl.tensor:
    MOST: gl.constexpr = most_owned_rows(plan.q_len, plan.splits)
    return inbox + INBOX_PARTS_AT + (split * MOST + owned_row) * ROW_PART_PITCH


@gluon.jit
def send_words(
    inbox: gl.tensor, row: gl.tensor, offset: gl.tensor, words: Registers, guard: gl.tensor, plan: SplitPlan
) -> None:
    """Sends words of this CTA's part of a row to the row's owner. `offset` is their place in the part, in bytes."""
    MOST: gl.constexpr = most_owned_rows(plan.q_len, plan.splits)
    owner = (row.to(gl.uint32) // MOST).to(gl.int32)
    address = _inbox_part(inbox, row - owner * MOST, split_index(plan), plan) + offset
    st_async(owner, address, words, inbox, guard & (owner != split_index(plan)))
    store_shared(address, words, guard & (owner == split_index(plan)))


@gluon.jit
def _received_part(address: gl.tensor) -> Sums:
    lse = as_float(load_shared(address + LSE_AT, 1)[0])
    return Sums(lse, gl.to_tensor(1.0), unpack_fp16(load_shared(address + 16 * (lane_index() & 7), 4)))


@gluon.jit
def merge_received_parts(inbox: gl.tensor, owned_row: gl.tensor, plan: SplitPlan) -> Sums:
    """Waits for the other CTAs' parts of a row, and merges them with this one's. Each of eight lanes has four words."""
    addresses = [_inbox_part(inbox, owned_row, split, plan) for split in indices(plan.splits)]
    mbarrier_wait(inbox, 0)
    return merged([_received_part(address) for address in addresses])
