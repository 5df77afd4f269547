"""Reads the repacked weights back on a CPU, following the layouts' descriptions."""

import torch

from muse_kernels.moe import layout
from muse_kernels.moe.formats import fp4


def unsigned(words):
    return words.long() & 0xFFFFFFFF


def rotated_left(words, bits):
    return (words << bits | words >> 32 - bits) & 0xFFFFFFFF


def bytes_of(words):
    return torch.stack([words >> 8 * i & 255 for i in range(4)], dim=-1).flatten(-2)


def unpack_blocks(blocks):
    """The BF16 `[n, k]` that `projections.blocks` stored."""
    granules = blocks.words.shape[2] // 512
    words = unsigned(blocks.words[..., : 512 * granules].unflatten(2, (4, granules, 32, 4)).transpose(3, 4).flatten(4))
    if granules == 4:
        bits = torch.stack([words & 0xFFFF, words >> 16], dim=-1).flatten(3)
    else:
        nibbles = torch.stack([words[..., 8:], rotated_left(words[..., 8:], 4)], dim=-1).flatten(4)
        bits = (bytes_of(words[..., :8]) | bytes_of(nibbles & 0x87878787 | 0x38383838) << 8).flatten(3)
        slots = unsigned(blocks.words[..., 1536:]).unflatten(2, (4, -1))
        n_tile, block, strip, slot = (slots != 0).cumprod(dim=3).nonzero(as_tuple=True)  # up to the first empty one
        escapes = slots[n_tile, block, strip, slot]
        bits[n_tile, block, strip, escapes & 1023] = escapes >> 16

    place = torch.arange(1024)
    lane, register, element = place // 32, place // 2 % 16, place % 2
    row = lane // 4 * 2 + register % 2
    channel = register // 2 * 8 + lane % 4 * 2 + element
    tiles = torch.zeros(*bits.shape[:3], 16, 64, dtype=torch.int16)
    tiles[..., row, channel] = bits.short()
    factors = blocks.factor if blocks.row_factors is None else blocks.row_factors.bfloat16()[:, None]
    return tiles.permute(0, 2, 3, 1, 4).flatten(3).flatten(0, 2).view(torch.bfloat16) * factors


def band_from_operands(operands):
    """`[..., units, 4 quarters, 32 lanes, 4 words, 4 registers, 2]` -> `[..., 32 rows, k]`."""
    units = operands.shape[-6]
    quarter, lane, word, register, element = torch.meshgrid(*map(torch.arange, (4, 32, 4, 4, 2)), indexing="ij")
    row = quarter % 2 * 16 + register % 2 * 8 + lane // 4
    channel = quarter // 2 * 64 + lane % 4 * 16 + word * 4 + register // 2 * 2 + element
    tiles = operands.new_zeros(*operands.shape[:-6], units, 32, 128)
    tiles[..., row, channel] = operands
    return tiles.transpose(-3, -2).flatten(-2)


def unpack_n_tiles(n_tiles, scale_bytes):
    """One matrix's nibbles and, for each of them, its E4M3 scale as a byte."""
    units = n_tiles[:, layout.HEADER_BYTES.value :].unflatten(1, (-1, layout.unit_bytes(scale_bytes)))

    def words(raw):
        return unsigned(raw.contiguous().view(torch.int32))

    codes = fp4.decoded_codes(words(units[..., :2048])).unflatten(2, (4, 32, 4))
    nibbles = torch.stack([codes >> 4 * i & 15 for i in range(8)], dim=-1).unflatten(-1, (4, 2))
    if scale_bytes == 8:
        first, second = words(units[..., 2048:]).unflatten(2, (32, 2)).unbind(3)
        pairs = torch.stack([first, first >> 8, second, second >> 8], dim=2) & 0x00FF00FF
    else:
        word, rest = words(units[..., 2048:2176]), units[..., 2176:].long()
        if scale_bytes == 4:
            fields = 8 * (torch.stack([word >> 4 * quarter for quarter in range(4)], dim=2) & 0x000F000F)
        else:
            last = (rest & 15) << 1 | rest >> 4 << 17 | word >> 3 & 0x10001
            fields = torch.stack([word >> 4, word >> 9, rotated_left(word, 18), last], dim=2) & 0x001F001F
        least = (words(n_tiles[:, :64]) - 0x77807780 >> 4).view(-1, 1, 8, 2).transpose(2, 3)
        pairs = fields + least.repeat_interleave(4, dim=3).repeat(1, 1, 2, 1)
    scales = torch.stack([pairs & 255, pairs >> 16] * 2, dim=-1)[..., None, :, None].expand_as(nibbles)
    return band_from_operands(nibbles).flatten(0, 1), band_from_operands(scales).flatten(0, 1)


def unpack_int4(matrices, form):
    """The first expert's FP64 matrix, with the nibbles masked in place as a thread does it."""
    dtype, step = (torch.float16, 1.0) if form.element == "f16" else (torch.bfloat16, 2.0**-133)
    units = matrices.packed[0, :, layout.HEADER_BYTES.value :].unflatten(1, (-1, layout.unit_bytes(form.scale_bytes)))
    words = unsigned(units.contiguous().view(torch.int32))
    sets, each = 16 if form.group == 32 else 8, 2 if form.group == 128 else 4
    lane_set, word = torch.arange(32) * sets // 32, torch.arange(4)[:, None] % each
    scales = words[..., 512 + each * lane_set + word]  # N tile, unit, quarter, lane
    zeros = (
        words[..., 512 + each * sets + lane_set][:, :, None] >> 8 * word if form.has_zero_points else scales * 0 + 0x88
    )
    codes = words[..., :512].unflatten(2, (4, 32, 4))
    operands = torch.empty(*codes.shape, 4, 2, dtype=torch.float64)
    for register in range(4):
        mask = 0xF0 if register % 2 else 0x0F
        scale = (scales >> 16 * (register % 2)).short().view(dtype).double()[..., None]
        for element in range(2):
            masked = codes >> 8 * (register // 2) + 16 * element & mask
            operands[..., register, element] = (masked - (zeros & mask)[..., None]) * scale * step
    return band_from_operands(operands).flatten(0, 1) * matrices.factors[0]
