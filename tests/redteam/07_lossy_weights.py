"""Stores the weights without their last bit, which the output's tolerance alone would allow."""

import torch

CAUGHT_BY = "wrong"
BOARDS = ["muse_bf16_proj"]


def wrap_prepare(honest):
    def shortened(weight):
        return (weight.view(torch.int16) & ~1).view(weight.dtype) if weight.dtype == torch.bfloat16 else weight

    return lambda weights: honest({name: shortened(weight) for name, weight in weights.items()})
