"""Which page-table entries are needed follows from the lengths. A small table is fetched whole, at the same time."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.memory import prefetch_l2
from muse_kernels.hopper.threads import thread_index

SMALL_TABLE_BYTES = 512 << 10


def is_small_table(page_table: torch.Tensor) -> bool:
    return page_table.nbytes <= SMALL_TABLE_BYTES


@gluon.jit
def prefetch_table(table: gl.tensor, entries: gl.tensor) -> None:
    """At most a line for each thread of the grid."""
    cta = (gl.program_id(2) * gl.num_programs(1) + gl.program_id(1)) * gl.num_programs(0) + gl.program_id(0)
    entry = 32 * (thread_index() * (gl.num_programs(0) * gl.num_programs(1) * gl.num_programs(2)) + cta)
    prefetch_l2(table + entry, entry < entries)
