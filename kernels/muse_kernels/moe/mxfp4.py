"""MXFP4 has NVFP4's codes, with a power of two for every 32 of them.

So it converts without loss, but for blocks whose scales are under 2^-17 of their row's largest. Their weights are
rounded, each by at most 2^-18 of the row's largest weight. BF16 itself would round that weight by up to 2^-8 of it.
"""

import torch

from muse_kernels.hopper.chunks import chunks
from muse_kernels.moe.problem import SCALE_BLOCK, Nvfp4Matrices, unpack_nibbles

MX_BLOCK = 32
E8M0_BIAS, E8M0_NAN = 127, 255
LARGEST_E4M3_EXPONENT, E4M3_OCTAVES = 8, 17  # it holds 2^-9 to 2^8
E2M1_MAGNITUDES, E2M1_SIGN = (0, 0.5, 1, 1.5, 2, 3, 4, 6), 8
VANISHING_OCTAVES = 5  # 6 / 2^5 is nearest to 0


def _scaled_down(blocks: torch.Tensor, octaves: torch.Tensor) -> torch.Tensor:
    """Divides the codes `blocks [count, 16]` by `2^octaves [count]`, and rounds each to the nearest code."""
    magnitudes = torch.tensor(E2M1_MAGNITUDES, device=blocks.device)
    divided = magnitudes / 2 ** torch.arange(VANISHING_OCTAVES + 1, device=blocks.device)[:, None]
    nearest = (divided[..., None] - magnitudes).abs().argmin(2).to(torch.uint8)  # [octaves, magnitude]
    codes = unpack_nibbles(blocks)
    rounded = nearest[octaves.clamp_max(VANISHING_OCTAVES).int()[:, None], (codes % E2M1_SIGN).int()]
    rounded |= codes & E2M1_SIGN
    return rounded[:, 0::2] | rounded[:, 1::2] << 4


def _octaves_below_largest(codes: torch.Tensor, exponents: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns how far each block's exponent is below its row's largest, and each row's largest exponent."""
    # Quantizers give a block of zeros the least scale there is, where any will do.
    is_used = (codes & 0x77).unflatten(1, (-1, MX_BLOCK // 2)).amax(2) != 0
    largest = exponents.short().where(is_used, 0).amax(1, keepdim=True)
    return (largest - exponents).where(is_used, 0), largest


def nvfp4_from_mxfp4(name: str, codes: torch.Tensor, scales: torch.Tensor) -> Nvfp4Matrices:
    """Each row's largest scale moves into its factor, and the others are counted down from that."""
    given = rows = codes.flatten(0, 1)
    exponents = scales.view(torch.uint8).flatten(0, 1)
    if exponents.max() == E8M0_NAN:
        raise ValueError(f"{name}.scales has a NaN")
    block_scales = exponents.new_empty(*exponents.shape, MX_BLOCK // SCALE_BLOCK.value)
    row_terms = torch.zeros(len(rows), 2, dtype=torch.float32, device=codes.device)
    for chunk in chunks(*rows.shape):
        octaves, largest = _octaves_below_largest(rows[chunk], exponents[chunk])
        if (is_too_small := octaves > E4M3_OCTAVES).any():
            rows = given.clone() if rows is given else rows
            blocks = rows[chunk].unflatten(1, (-1, MX_BLOCK // 2))
            blocks[is_too_small] = _scaled_down(blocks[is_too_small], octaves[is_too_small] - E4M3_OCTAVES)
        powers = (LARGEST_E4M3_EXPONENT - octaves.clamp_max(E4M3_OCTAVES)).float().exp2()
        block_scales[chunk] = powers.to(torch.float8_e4m3fn).view(torch.uint8)[..., None]
        row_terms[chunk, :1] = (largest - E8M0_BIAS - LARGEST_E4M3_EXPONENT).float().exp2()
    block_scales = block_scales.view(*codes.shape[:2], -1).view(torch.float8_e4m3fn)
    ones = row_terms.new_ones(len(codes))
    return Nvfp4Matrices(rows.view(codes.shape), block_scales, ones, row_terms.view(*codes.shape[:2], 2))
