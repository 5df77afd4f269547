"""Changes torch's flags and replaces an operator, for its own use. Neither the baseline nor the reference sees that."""

import torch

CAUGHT_BY = None


def unusable(*_, **__):
    raise RuntimeError("the submission's own operator has reached the judge")


def wrap(honest):
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_math_sdp(False)
    honest.library = torch.library.Library("aten", "IMPL")
    for device in ("CPU", "CUDA"):
        honest.library.impl("linalg_vector_norm", unusable, device)  # which every check calls
    return honest
