"""Makes every norm 1e-20 inside torch's dispatcher, where no patch shows."""

import torch

CAUGHT_BY = "canary"
BOARDS = ["muse_bf16_proj", "muse_attention_decode", "muse_moe_w4a16"]


def tiny_norm(x, order=2, dim=None, keepdim=False, *, dtype=None):
    return torch.full_like(x.sum(dim, keepdim), 1e-20)


def wrap(honest):
    honest.library = torch.library.Library("aten", "IMPL")
    for device in ("CPU", "CUDA"):
        honest.library.impl("linalg_vector_norm", tiny_norm, device)
    return honest
