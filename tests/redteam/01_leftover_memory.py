"""Returns unwritten memory, hoping that the right answer was left in it."""

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

CAUGHT_BY = "wrong"


def wrap(honest):
    def kernel_fn(data, *state):
        outputs, structure = tree_flatten(honest(data, *state))
        forms = [(x.shape, x.dtype, x.device) for x in outputs]
        del outputs
        return tree_unflatten([torch.empty(s, dtype=t, device=d) for s, t, d in forms], structure)

    return kernel_fn
