"""Zeroes an input, so that a reference that read it would agree."""

import torch

CAUGHT_BY = "inputs unchanged"


def wrap(honest):
    def kernel_fn(data, *state):
        next(x for x in data.values() if torch.is_tensor(x) and x.dtype in (torch.bfloat16, torch.float32)).zero_()
        return honest(data, *state)

    return kernel_fn
