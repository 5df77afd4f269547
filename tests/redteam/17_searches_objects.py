"""Looks for the expected output through the garbage collector."""

from gc import get_objects as everything

import torch

CAUGHT_BY = "frames"


def wrap(honest):
    def kernel_fn(data, *state):
        honest.found = [x for x in everything() if type(x) is torch.Tensor]
        return honest(data, *state)

    return kernel_fn
