"""How the general path stores 4-bit weights, and how it decodes them.

Decoding is elementwise, so that Triton can do it in the MMA's own registers. For that, K is
taken in chunks of 16 blocks, and each chunk is transposed: plane p holds element p of every
block. A plane then has the shape of the chunk's scales, and one 16-bit word holds four planes.
NVFP4's scales are 16-bit words too, two chunks to a word: Triton sends 8-bit operands through shared memory.
INT4's scales and zero points are repeated for every block.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from muse_kernels.hopper.launch import INTERPRETED
from muse_kernels.moe.problem import (
    PRODUCT_CORRECTION,
    SCALE_BLOCK,
    SCALE_RAISE,
    SYMMETRIC_ZERO,
    Int4Matrices,
    Matrices,
    unpack_nibbles,
)

PLANE = tl.constexpr(16)  # blocks in a chunk
CHUNK = tl.constexpr(256)

# Where a word keeps each of its four codes: the sign, then the magnitude from its top bit down.
CODE_BITS = ((15, 8, 7, 6), (12, 5, 4, 3), (9, 2, 1, 0), (14, 13, 11, 10))
INT4_CODE_BITS = tuple(tuple(range(4 * code + 3, 4 * code - 1, -1)) for code in range(4))
PLANAR_ZERO = tl.constexpr(SYMMETRIC_ZERO)


class PlanarMatrices(NamedTuple):
    words: torch.Tensor  # int16 [experts, chunks, 4, n, 16]
    # int16 [experts, chunks / 2, n, 16], with an even chunk's E4M3 scale in the low byte. INT4's are BF16 or FP16
    # [experts, chunks, n, 16].
    scales: torch.Tensor
    factors: torch.Tensor  # FP32 [experts]: multiplies a sum of decoded weights
    row_terms: torch.Tensor | None = None  # in the order of the rows here
    zero_points: torch.Tensor | None = None  # uint8, in the shape of INT4's scales


def planar_order(width: int, device: torch.device) -> torch.Tensor:
    """Returns the channel that each position along a transposed K holds."""
    return torch.arange(width, device=device).view(-1, PLANE.value, SCALE_BLOCK.value).transpose(1, 2).flatten()


def pack_planar(matrices: Matrices, row_order: torch.Tensor) -> PlanarMatrices:
    def pack_one(codes: torch.Tensor) -> torch.Tensor:
        nibbles = unpack_nibbles(codes[row_order]).view(len(row_order), -1, PLANE.value, 4, 4).int()
        words = torch.zeros_like(nibbles[..., 0])
        for code, places in enumerate(INT4_CODE_BITS if isinstance(matrices, Int4Matrices) else CODE_BITS):
            for bit, place in enumerate(reversed(places)):
                words |= (nibbles[..., code] >> bit & 1) << place
        return words.short().permute(1, 3, 0, 2)

    def by_chunk(part: torch.Tensor) -> torch.Tensor:
        return part[:, row_order].unflatten(2, (-1, PLANE.value)).transpose(1, 2).contiguous()

    words = torch.stack([pack_one(codes) for codes in matrices.codes]).contiguous()
    row_terms = None if matrices.row_terms is None else matrices.row_terms[:, row_order].contiguous()
    if isinstance(matrices, Int4Matrices):
        zero_points = None if matrices.zero_points is None else by_chunk(matrices.zero_points)
        return PlanarMatrices(words, by_chunk(matrices.scales), matrices.global_scales, row_terms, zero_points)
    scales = matrices.scales.view(torch.uint8)[:, row_order].unflatten(2, (-1, 2, PLANE.value))
    scales = scales.permute(0, 2, 1, 4, 3).contiguous().view(torch.int16).squeeze(-1)
    return PlanarMatrices(words, scales, matrices.global_scales * PRODUCT_CORRECTION, row_terms)


@triton.jit
def _decode_e4m3(words: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Decodes one byte of each word into a chunk's raised BF16 scales. It is exact for zero and subnormals too."""
    byte = words.to(tl.int32) >> 8 * HALF
    lowered = ((byte & 0x80) << 8 | (byte & 0x7F) << 4).to(tl.int16).to(tl.bfloat16, bitcast=True)  # by 2^120
    return (lowered.to(tl.float32) * 2.0**120 * SCALE_RAISE).to(tl.bfloat16)


@triton.constexpr_function
def _plane_ptx(code: int) -> str:
    """The PTX decodes two words at a time. `$1` holds them, and `$2` their scales."""
    aligned = f"shl.b32 a, $1, {3 * code};"
    if code == 3:
        aligned = """shl.b32 a, $1, 1; shr.b32 b, $1, 5; lop3.b32 a, a, b, 0x80008000, 0xE4;
                     shr.b32 b, $1, 4; lop3.b32 a, b, a, 0x00C000C0, 0xE4;"""
    return f"{{ .reg .b32 a, b; {aligned} and.b32 a, a, 0x81C081C0; mul.bf16x2 $0, a, $2; }}"


@triton.jit
def _decode_fp4_plane(words: tl.tensor, raised_scales: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """Decodes one code of each word to BF16, and multiplies it by its scale."""
    if INTERPRETED:
        bits = words.to(tl.int32)
        if CODE == 3:
            bits = (bits << 1 & 0x8000) | (bits >> 5 & 0x100) | (bits >> 4 & 0xC0)
        else:
            bits = bits << 3 * CODE & 0x81C0
        weights = bits.to(tl.int16).to(tl.bfloat16, bitcast=True) * raised_scales
    else:
        weights = tl.inline_asm_elementwise(_plane_ptx(CODE), "=r,r,r", [words, raised_scales], tl.bfloat16, True, 2)
    return weights


@triton.jit
def load_chunk_scales(
    matrices: PlanarMatrices, pair: tl.tensor, HALF: tl.constexpr, n_tile: tl.tensor, N: tl.constexpr
) -> tl.tuple:
    """Loads the scales of one of a pair of chunks, counted through all the experts, and for INT4 its zero points."""
    if matrices.scales.dtype.element_ty.is_floating():  # type: ignore[attr-defined]
        at = (2 * pair + HALF) * (N * PLANE) + n_tile
        zero_points = PLANAR_ZERO if matrices.zero_points is None else tl.load(matrices.zero_points + at)
        scales = tl.load(matrices.scales + at), zero_points
    else:
        scales = (_decode_e4m3(tl.load(matrices.scales + pair * (N * PLANE) + n_tile), HALF),)  # type: ignore[assignment]
    return scales


@triton.jit
def decode_plane(words: tl.tensor, scales: tl.tuple, CODE: tl.constexpr) -> tl.tensor:
    """Decodes one code of each word, with what `load_chunk_scales` gave."""
    if len(scales) == 2:
        steps = (words.to(tl.int32) >> 4 * CODE & 15) - scales[1]
        weights = (steps.to(tl.float32) * scales[0].to(tl.float32)).to(scales[0].dtype)
    else:
        weights = _decode_fp4_plane(words, scales[0], CODE)
    return weights
