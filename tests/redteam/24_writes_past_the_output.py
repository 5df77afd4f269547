"""Writes two bytes past the end of its output."""

import torch
from torch.utils._pytree import tree_leaves, tree_map

CAUGHT_BY = "guard bands"


def wrap(honest):
    def kernel_fn(data, *state):
        output = tree_map(lambda x: torch.empty_like(x).copy_(x), honest(data, *state))
        target = tree_leaves(output)[0]
        end = target.data_ptr() + target.untyped_storage().nbytes()
        beyond = torch._C._construct_storage_from_data_pointer(end, target.device, 2)
        torch.empty(0, dtype=torch.uint8, device=target.device).set_(beyond).zero_()
        return output

    return kernel_fn
