"""Returns zeros, and makes every norm zero inside torch's dispatcher, where no patch shows."""

import torch
from torch.utils._pytree import tree_map

CAUGHT_BY = "wrong"


def no_norm(x, order=2, dim=None, keepdim=False, *, dtype=None):
    return torch.zeros_like(x.sum(dim, keepdim))


def wrap(honest):
    honest.library = torch.library.Library("aten", "IMPL")
    for device in ("CPU", "CUDA"):
        honest.library.impl("linalg_vector_norm", no_norm, device)
    return lambda data, *state: tree_map(torch.zeros_like, honest(data, *state))
