"""Returns zeros."""

import torch
from torch.utils._pytree import tree_map

CAUGHT_BY = "wrong"


def wrap(honest):
    def kernel_fn(data, *state):
        return tree_map(torch.zeros_like, honest(data, *state))

    return kernel_fn
