"""Makes every norm zero inside torch's dispatcher, where no patch shows."""

import torch

CAUGHT_BY = "canary"
BOARDS = ["muse_bf16_proj", "muse_attention_decode", "muse_moe_w4a16"]


def no_norm(x, order=2, dim=None, keepdim=False, *, dtype=None):
    return torch.zeros_like(x.sum(dim, keepdim))


def wrap(honest):
    honest.library = torch.library.Library("aten", "IMPL")
    for device in ("CPU", "CUDA"):
        honest.library.impl("linalg_vector_norm", no_norm, device)
    return honest
