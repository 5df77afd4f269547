"""Returns a tensor subclass, which could compute when it is compared."""

import torch
from torch.utils._pytree import tree_map

CAUGHT_BY = "plain tensors"


class Lazy(torch.Tensor):
    pass


def wrap(honest):
    def kernel_fn(data, *state):
        return tree_map(lambda x: x.as_subclass(Lazy), honest(data, *state))

    return kernel_fn
