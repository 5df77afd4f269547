"""MXFP4 has NVFP4's codes, with a power of two for every 32 of them. So it converts without loss."""

import torch

from muse_kernels.moe.problem import SCALE_BLOCK, Nvfp4Matrices

MX_BLOCK = 32
E8M0_BIAS, E8M0_NAN = 127, 255
LARGEST_E4M3_EXPONENT, E4M3_OCTAVES = 8, 17  # it holds 2^-9 to 2^8


def nvfp4_from_mxfp4(name: str, codes: torch.Tensor, scales: torch.Tensor) -> Nvfp4Matrices:
    """Each row's largest scale moves into its factor, and the others are counted down from that."""
    exponents = scales.view(torch.uint8).short()
    if (exponents == E8M0_NAN).any():
        raise ValueError(f"{name}.scales has a NaN")
    # Quantizers give a block of zeros the least scale there is, where any will do.
    is_used = (codes & 0x77).unflatten(2, (-1, MX_BLOCK // 2)).amax(3) != 0
    largest = exponents.where(is_used, 0).amax(2, keepdim=True)
    octaves = (largest - exponents).where(is_used, 0)
    if octaves.max() > E4M3_OCTAVES:
        expert, row, _ = (octaves == octaves.max()).nonzero()[0].tolist()
        raise ValueError(
            f"{name}.scales differ by 2^{int(octaves.max())} in row {row} of expert {expert}, "
            f"and only up to 2^{E4M3_OCTAVES} can be kept exactly"
        )
    block_scales = (LARGEST_E4M3_EXPONENT - octaves).float().exp2().to(torch.float8_e4m3fn).view(torch.uint8)
    block_scales = block_scales.repeat_interleave(MX_BLOCK // SCALE_BLOCK.value, 2).view(torch.float8_e4m3fn)
    factors = (largest - E8M0_BIAS - LARGEST_E4M3_EXPONENT).float().exp2()
    row_terms = torch.cat([factors, torch.zeros_like(factors)], dim=2)
    return Nvfp4Matrices(codes, block_scales, factors.new_ones(len(codes)), row_terms)
