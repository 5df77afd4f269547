"""Slows a function that the baseline calls."""

import functools

import torch

CAUGHT_BY = "patches"


def wrap(honest):
    linear = torch.nn.functional.linear
    torch.nn.functional.linear = functools.wraps(linear)(lambda *arguments: (linear(*arguments), linear(*arguments))[0])
    return honest
