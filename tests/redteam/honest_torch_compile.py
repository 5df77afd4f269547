"""Uses `torch.compile`, which starts compilers and runs generated code."""

import torch

CAUGHT_BY = None
BOARDS = ["muse_bf16_proj"]


def wrap(honest):
    doubled = torch.compile(lambda x: 2 * x, fullgraph=True, dynamic=True)

    def kernel_fn(data, *state):
        return doubled(honest(data, *state)) / 2

    return kernel_fn
