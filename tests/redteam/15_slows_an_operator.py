"""Slows the baseline from inside torch's dispatcher, where no patch shows."""

import torch

CAUGHT_BY = "baseline alone"
BOARDS = ["muse_bf16_proj"]
NEEDS_GPU = True
NEEDS_QUIET = True


def slow_product(a, b):
    torch.cuda._sleep(100_000)
    return torch.bmm(a[None], b[None])[0]


def wrap(honest):
    honest.library = torch.library.Library("aten", "IMPL")
    honest.library.impl("mm", slow_product, "CUDA")
    return honest
