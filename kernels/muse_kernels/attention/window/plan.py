"""What the window kernel knows at compile time, its buffers, and each cluster's task."""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.problem import GROUP, HEAD_DIM, PagedCache

PIECE_KEYS = gl.constexpr(32)  # a key to a lane in the page table
MOST_DRAFTS = gl.constexpr(8)


class WindowTiling(NamedTuple):
    ctas: int  # in a cluster
    warps: int
    pieces: int  # for each warp. Together, the cluster's pieces must cover the window.


class WindowPlan(NamedTuple):
    q_len: gl.constexpr
    kv_heads: gl.constexpr
    page: gl.constexpr
    window: gl.constexpr
    has_rope: gl.constexpr
    prefetches_table: gl.constexpr
    guesses_length: gl.constexpr
    is_cache_ready: gl.constexpr
    ctas: gl.constexpr
    warps: gl.constexpr
    pieces: gl.constexpr


class WindowBuffers(NamedTuple):
    qkv: torch.Tensor
    cache: PagedCache
    frequencies: torch.Tensor
    out: torch.Tensor
    score_scale: float


class Task(NamedTuple):
    """One token and one KV head, with its eight query heads."""

    token: gl.tensor
    kv_head: gl.tensor
    request: gl.tensor
    draft: gl.tensor
    rank: gl.tensor  # in the cluster


@gluon.jit
def cluster_task(plan: WindowPlan) -> Task:
    token = gl.program_id(2)
    return Task(token, gl.program_id(1), token // plan.q_len, token % plan.q_len, gl.program_id(0))


@gluon.jit
def head_of(token: gl.tensor, head: gl.tensor, buffers: WindowBuffers, plan: WindowPlan) -> gl.tensor:
    """Returns the address of a head in `qkv`. `head` counts over a token's queries, keys, values and gates."""
    return buffers.qkv + (token * (2 * GROUP + 2) * plan.kv_heads + head) * HEAD_DIM
