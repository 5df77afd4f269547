"""How a CTA hands on its parts of a request's rows: through its cluster's inboxes, or else through a mailbox."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.inbox import open_parts_inbox, send_words
from muse_kernels.attention.parts import LSE_AT
from muse_kernels.attention.problem import PART_WORDS
from muse_kernels.attention.splits import Q_HEADS, SplitBuffers, SplitPlan
from muse_kernels.hopper.clusters import cluster_arrive, cluster_wait
from muse_kernels.hopper.mailbox import post_words
from muse_kernels.hopper.memory import store_global
from muse_kernels.hopper.threads import Registers, as_word, thread_index


class PartPlace(NamedTuple):
    row: gl.tensor  # within the request
    slot: gl.tensor  # the split's, in a mailbox
    inbox: gl.tensor  # its address, in a cluster


@gluon.jit
def join_request(inbox: gl.tensor, plan: SplitPlan) -> None:
    """Every thread of the CTA calls this at its start."""
    if plan.is_cluster:
        open_parts_inbox(inbox, plan)
        cluster_arrive()


@gluon.jit
def leave_request(plan: SplitPlan) -> None:
    """The warps that post nothing call this at their end."""
    if plan.is_cluster:
        cluster_wait()


@gluon.jit
def _open_slot(slot: gl.tensor, buffers: SplitBuffers, ROWS: gl.constexpr, THREADS: gl.constexpr) -> None:
    """Writes zeros over the slot's zeros. That puts it in L2, where a poll would otherwise fetch it from memory."""
    store_global(buffers.lse + (slot * ROWS + thread_index()), (0,), thread_index() < ROWS)
    for first in gl.static_range(0, ROWS * PART_WORDS, 4 * THREADS):
        word = first + 4 * thread_index()
        store_global(buffers.parts + (slot * ROWS * PART_WORDS + word), (0, 0, 0, 0), word < ROWS * PART_WORDS)


@gluon.jit
def prepare_to_post(slot: gl.tensor, buffers: SplitBuffers, plan: SplitPlan, WARPS: gl.constexpr) -> None:
    """The warps that will post call this while they wait for their first keys."""
    if plan.is_cluster:
        cluster_wait()
    elif plan.splits:  # long splits gain nothing by it
        _open_slot(slot, buffers, plan.q_len * Q_HEADS, 32 * WARPS)


@gluon.jit
def _mailbox_entry(place: PartPlace, plan: SplitPlan) -> gl.tensor:
    return place.slot * (plan.q_len * Q_HEADS) + place.row


@gluon.jit
def post_channels(
    words: Registers, first_word: gl.tensor, place: PartPlace, buffers: SplitBuffers, plan: SplitPlan
) -> None:
    if plan.is_cluster:
        send_words(place.inbox, place.row, 4 * first_word, words, True, plan)
    else:
        post_words(buffers.parts + (_mailbox_entry(place, plan) * PART_WORDS + first_word), words, True)


@gluon.jit
def post_lse(lse: gl.tensor, guard: gl.tensor, place: PartPlace, buffers: SplitBuffers, plan: SplitPlan) -> None:
    if plan.is_cluster:
        send_words(place.inbox, place.row, LSE_AT, (as_word(lse),), guard, plan)
    else:
        post_words(buffers.lse + _mailbox_entry(place, plan), (as_word(lse),), guard)
