"""A checkpoint's dense 4-bit matrices. No kernel of ours multiplies one, so they are widened to BF16."""

import torch

from muse_kernels.api.checkpoints.files import Checkpoint
from muse_kernels.api.checkpoints.layouts import read_projection
from muse_kernels.api.expert_weights import E8M0
from muse_kernels.moe.mxfp4 import E2M1_MAGNITUDES
from muse_kernels.moe.problem import unpack_nibbles


def read_dense(checkpoint: Checkpoint, stem: str, device: torch.device) -> torch.Tensor:
    """The `[n, k]` weight of a linear layer such as "model.layers.3.self_attn.q_proj", without its bias."""
    projection = read_projection(checkpoint, stem)
    magnitudes = torch.tensor(E2M1_MAGNITUDES, device=device)
    values = torch.cat([magnitudes, -magnitudes])[unpack_nibbles(projection.codes[0].to(device)).int()]
    scales = projection.scales[0].to(device)
    if projection.global_scales is None:
        scales = scales.view(E8M0).float()
    else:
        scales = scales.float() * projection.global_scales.to(device)
    return (values.unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1).bfloat16()
