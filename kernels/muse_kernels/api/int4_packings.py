"""How compressed-tensors, GPTQ and AWQ pack eight codes into an int32, and the `Int4Weight` that each stands for.

Checkpoints and servers both hold these forms. All three count their codes and zero points from 0 to 15. Here every
tensor has the experts as its first axis.
"""

import torch

from muse_kernels.api.int4_weights import Int4Weight
from muse_kernels.moe.problem import unpack_nibbles

CODES_IN_A_WORD = 8
AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word has each of its eight outputs
ONE_IN_EVERY_NIBBLE = 0x11111111
EXPERTS_AT_A_TIME = 8  # whose codes take a byte each while they are transposed


def _bytes(words: torch.Tensor) -> torch.Tensor:
    return words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)


def _unpack_awq(words: torch.Tensor) -> torch.Tensor:
    """`[experts, any, n / 8]` -> uint8 `[experts, n, any]`."""
    return unpack_nibbles(_bytes(words)).unflatten(2, (-1, CODES_IN_A_WORD))[..., AWQ_NIBBLES].flatten(2).mT


def from_compressed_tensors(codes: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor | None) -> Int4Weight:
    """`codes [experts, n, k / 8]`, `scales [experts, n, groups]` and `zero_points [experts, n / 8, groups]`.

    A word has its first value in its lowest bits. The zero points may also be packed two to a byte.
    """
    unpacked = None if zero_points is None else unpack_nibbles(_bytes(zero_points.mT)).mT.contiguous()
    return Int4Weight(_bytes(codes), scales.contiguous(), unpacked)


def from_gptq(codes: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor | None) -> Int4Weight:
    """The transposes of compressed-tensors' three. The zero points are as `gptq_v2` has them."""
    return from_compressed_tensors(codes.mT, scales.mT, None if zero_points is None else zero_points.mT)


def from_gptq_v1(codes: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor) -> Int4Weight:
    """Its zero points are stored less 1. GPTQModel subtracts from whole words, so a 0 borrows from its neighbour."""
    return from_gptq(codes, scales, zero_points + ONE_IN_EVERY_NIBBLE)


def from_awq(codes: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor) -> Int4Weight:
    """`codes [experts, k, n / 8]`, `scales [experts, groups, n]` and `zero_points [experts, groups, n / 8]`."""
    unpacked = map(_unpack_awq, codes.split(EXPERTS_AT_A_TIME))
    paired = torch.cat([rows[..., ::2] | rows[..., 1::2] << 4 for rows in unpacked])
    return Int4Weight(paired.contiguous(), scales.mT.contiguous(), _unpack_awq(zero_points).contiguous())
