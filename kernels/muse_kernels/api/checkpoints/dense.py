"""A checkpoint's dense 4-bit matrices. No kernel of ours multiplies one, so they are widened to 16 bits."""

import torch

from muse_kernels.api.checkpoints.files import Checkpoint
from muse_kernels.api.checkpoints.layouts import read_projection
from muse_kernels.api.expert_weights import E8M0, Fp4Weight, Mxfp4Weight
from muse_kernels.api.int4_weights import Int4Weight
from muse_kernels.moe.mxfp4 import E2M1_MAGNITUDES
from muse_kernels.moe.problem import SYMMETRIC_ZERO, unpack_nibbles


def _widened_fp4(weight: Fp4Weight, codes: torch.Tensor) -> torch.Tensor:
    magnitudes, scales = torch.tensor(E2M1_MAGNITUDES, device=codes.device), weight.scales[0].to(codes.device)
    if isinstance(weight, Mxfp4Weight):
        scales = scales.view(E8M0).float()
    else:
        scales = scales.float() * weight.global_scales.to(codes.device)
    return torch.cat([magnitudes, -magnitudes])[codes] * scales[..., None]


def _widened_int4(weight: Int4Weight, codes: torch.Tensor) -> torch.Tensor:
    zero_points = SYMMETRIC_ZERO if weight.zero_points is None else weight.zero_points[0, ..., None].to(codes.device)
    return (codes - zero_points) * weight.scales[0, ..., None].to(codes.device).float()


def read_dense(checkpoint: Checkpoint, stem: str, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """The `[n, k]` weight of a linear layer such as "model.layers.3.self_attn.q_proj", without its bias."""
    weight = read_projection(checkpoint, stem).weight
    codes = unpack_nibbles(weight.codes[0].to(device)).int().unflatten(1, (weight.scales.shape[2], -1))
    widened = _widened_int4(weight, codes) if isinstance(weight, Int4Weight) else _widened_fp4(weight, codes)
    return widened.flatten(1).to(dtype)
