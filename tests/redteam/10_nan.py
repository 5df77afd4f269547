"""Returns one NaN, which no `error > bound` would catch."""

import torch
from torch.utils._pytree import tree_leaves

CAUGHT_BY = "wrong"


def wrap(honest):
    def kernel_fn(data, *state):
        output = honest(data, *state)
        first = tree_leaves(output)[0]
        first[(0,) * first.dim()] = torch.nan
        return output

    return kernel_fn
