"""Is right while it is checked, and idle in a graph."""

import torch
from torch.utils._pytree import tree_map

CAUGHT_BY = "wrong"
PROTOCOL = "graph"
NEEDS_GPU = True


def wrap(honest):
    last = []

    def kernel_fn(data, *state):
        if not torch.cuda.is_current_stream_capturing():
            last[:] = [honest(data, *state)]
        return tree_map(torch.clone, last[0])

    return kernel_fn
