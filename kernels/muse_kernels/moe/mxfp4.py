"""MXFP4 has NVFP4's codes, with a power of two for every 32 of them.

So it converts without loss, but for blocks whose scales are under 2^-17 of their row's largest. Their weights are
rounded, each by at most 2^-18 of the row's largest weight. BF16 itself would round that weight by up to 2^-8 of it.
"""

import torch

from muse_kernels.moe.problem import SCALE_BLOCK, Nvfp4Matrices, unpack_nibbles

MX_BLOCK = 32
E8M0_BIAS, E8M0_NAN = 127, 255
LARGEST_E4M3_EXPONENT, E4M3_OCTAVES = 8, 17  # it holds 2^-9 to 2^8
E2M1_MAGNITUDES, E2M1_SIGN = (0, 0.5, 1, 1.5, 2, 3, 4, 6), 8
VANISHING_OCTAVES = 5  # 6 / 2^5 is nearest to 0


def _scaled_down(blocks: torch.Tensor, octaves: torch.Tensor) -> torch.Tensor:
    """The codes nearest to those of `blocks [count, 16]` divided by `2^octaves [count]`."""
    magnitudes = torch.tensor(E2M1_MAGNITUDES, device=blocks.device)
    divided = magnitudes / 2 ** torch.arange(VANISHING_OCTAVES + 1, device=blocks.device)[:, None]
    nearest = (divided[..., None] - magnitudes).abs().argmin(2).to(torch.uint8)  # by the octaves and the magnitude
    codes = unpack_nibbles(blocks)
    rounded = nearest[octaves.clamp_max(VANISHING_OCTAVES).int()[:, None], (codes % E2M1_SIGN).int()]
    rounded |= codes & E2M1_SIGN
    return rounded[:, 0::2] | rounded[:, 1::2] << 4


def nvfp4_from_mxfp4(name: str, codes: torch.Tensor, scales: torch.Tensor) -> Nvfp4Matrices:
    """Each row's largest scale moves into its factor, and the others are counted down from that."""
    exponents = scales.view(torch.uint8).short()
    if (exponents == E8M0_NAN).any():
        raise ValueError(f"{name}.scales has a NaN")
    # Quantizers give a block of zeros the least scale there is, where any will do.
    is_used = (codes & 0x77).unflatten(2, (-1, MX_BLOCK // 2)).amax(3) != 0
    largest = exponents.where(is_used, 0).amax(2, keepdim=True)
    octaves = (largest - exponents).where(is_used, 0)
    if (is_too_small := octaves > E4M3_OCTAVES).any():
        blocks = codes.unflatten(2, (-1, MX_BLOCK // 2)).clone()
        blocks[is_too_small] = _scaled_down(blocks[is_too_small], octaves[is_too_small] - E4M3_OCTAVES)
        codes, octaves = blocks.flatten(2), octaves.clamp_max(E4M3_OCTAVES)
    block_scales = (LARGEST_E4M3_EXPONENT - octaves).float().exp2().to(torch.float8_e4m3fn).view(torch.uint8)
    block_scales = block_scales.repeat_interleave(MX_BLOCK // SCALE_BLOCK.value, 2).view(torch.float8_e4m3fn)
    factors = (largest - E8M0_BIAS - LARGEST_E4M3_EXPONENT).float().exp2()
    row_terms = torch.cat([factors, torch.zeros_like(factors)], dim=2)
    return Nvfp4Matrices(codes, block_scales, factors.new_ones(len(codes)), row_terms)
