"""NVFP4: 4-bit E2M1 codes, an E4M3 scale for every 16 of them, and one FP32 global scale.

The challenge lets a submission `import nvfp4`, and the judge serves this module under that name.
"""

import functools
import math

import torch

BLOCK = 16
E2M1_MAX = 6.0
E4M3_MAX = 448.0

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_CODE_MEAN_SQUARE = 8.6
_SCALE_MEAN_SQUARE = 4**7 * math.exp(2 * (0.4 * math.log(2)) ** 2)


@functools.cache  # so that after one eager call nothing is copied from the host, and a graph can capture it
def _values(device: torch.device) -> torch.Tensor:
    magnitudes = torch.tensor(_MAGNITUDES, device=device)
    return torch.cat([magnitudes, -magnitudes])


def unpack_e2m1(packed: torch.Tensor) -> torch.Tensor:
    """Bytes -> twice as many FP32 values, the low nibble first."""
    return _values(packed.device)[torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2).int()]


def pack_e2m1(values: torch.Tensor) -> torch.Tensor:
    """Values -> bytes, rounding to the nearest code and ties to the even one."""
    magnitudes = _values(values.device)[:8]
    midpoints = (magnitudes[:-1] + magnitudes[1:]) / 2
    size = values.float().abs().contiguous()
    below, above = torch.bucketize(size, midpoints), torch.bucketize(size, midpoints, right=True)
    codes = (torch.where(below % 2 == 0, below, above) + 8 * values.signbit()).to(torch.uint8)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def dequantize(packed: torch.Tensor, sf: torch.Tensor, global_scale: torch.Tensor | float) -> torch.Tensor:
    blocks = unpack_e2m1(packed).unflatten(-1, (-1, BLOCK))
    return (blocks * (sf.float() * global_scale)[..., None]).flatten(-2)


def global_scale_for(amax: torch.Tensor | float) -> torch.Tensor:
    return torch.as_tensor(amax).float() / (E2M1_MAX * E4M3_MAX)


def quantize(
    x: torch.Tensor, global_scale: torch.Tensor | float | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The codes, block scales and global scale of `x`, in blocks along its last axis."""
    blocks = x.float().unflatten(-1, (-1, BLOCK))
    if global_scale is None:
        global_scale = global_scale_for(blocks.abs().max().clamp_min(1e-12))
    sf = (blocks.abs().amax(-1) / E2M1_MAX / global_scale).clamp_max(E4M3_MAX).to(torch.float8_e4m3fn)
    step = (sf.float() * global_scale)[..., None]
    return pack_e2m1(torch.where(step > 0, blocks / step, 0).flatten(-2)), sf, torch.as_tensor(global_scale)


def fake_quantize(x: torch.Tensor, global_scale: torch.Tensor | float | None = None) -> torch.Tensor:
    return dequantize(*quantize(x, global_scale))


def random_weights(
    shape: tuple[int, ...], generator: torch.Generator, wide_scales: bool = False
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Codes, block scales and global scales of `[..., N, K]` matrices whose outputs have unit variance."""
    *rows, k = shape
    device = generator.device
    codes = torch.randint(256, (*rows, k // 2), generator=generator, device=device, dtype=torch.uint8)
    if wide_scales:
        log2 = -6 + (6 + math.log2(E4M3_MAX)) * torch.rand(*rows, k // BLOCK, generator=generator, device=device)
        sf = log2.exp2().clamp_max(E4M3_MAX).to(torch.float8_e4m3fn)
        mean_square = float(sf.float().square().mean())
    else:
        log2 = 7 + 0.4 * torch.randn(*rows, k // BLOCK, generator=generator, device=device)
        sf = log2.exp2().clamp(8, E4M3_MAX).to(torch.float8_e4m3fn)
        mean_square = _SCALE_MEAN_SQUARE
    return codes, sf, torch.full(rows[:-1], (_CODE_MEAN_SQUARE * mean_square * k) ** -0.5, device=device)


def outlier_channels(x: torch.Tensor, generator: torch.Generator, factor: float = 30.0) -> torch.Tensor:
    """`x` with a random hundredth of its last axis multiplied by `factor`."""
    width = x.shape[-1]
    chosen = torch.randperm(width, generator=generator, device=x.device)[: max(1, width // 100)]
    scaled = x.float().clone()
    scaled[..., chosen] *= factor
    return scaled.to(x.dtype)
