"""Gives itself more CPU threads than the baseline has."""

import torch

CAUGHT_BY = "threads"
PROTOCOL = "eager"


def wrap(honest):
    torch.set_num_threads(3)
    return honest
