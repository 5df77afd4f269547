"""What is fetched into L2 at the start, so that a later step does not wait for memory."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.attention.problem import PagedCache
from muse_kernels.hopper.memory import prefetch_l2
from muse_kernels.hopper.threads import thread_index

SMALL_TABLE_BYTES = 512 << 10


def is_small_table(page_table: torch.Tensor) -> bool:
    return page_table.nbytes <= SMALL_TABLE_BYTES


@gluon.jit
def prefetch_table(table: gl.tensor, entries: gl.tensor) -> None:
    """Prefetches a small page table while the lengths are on their way. A thread takes at most one line."""
    cta = (gl.program_id(2) * gl.num_programs(1) + gl.program_id(1)) * gl.num_programs(0) + gl.program_id(0)
    entry = 32 * (thread_index() * (gl.num_programs(0) * gl.num_programs(1) * gl.num_programs(2)) + cta)
    prefetch_l2(table + entry, entry < entries)


@gluon.jit
def prefetch_beside_qkv(token: gl.tensor, cache: PagedCache, frequencies: gl.tensor) -> None:
    """Prefetches what is later loaded along with `qkv`. That is in L2 already if the previous kernel wrote it."""
    is_chosen = thread_index() == 32  # the first warp has the most to do
    prefetch_l2(frequencies, is_chosen)
    prefetch_l2(cache.new_rows + token, is_chosen)
    prefetch_l2(cache.key_scale, is_chosen)
    prefetch_l2(cache.value_scale, is_chosen)
