"""How the skinny kernel stores BF16 weights, in 12 bits where they allow it, and how a lane decodes them.

A block is a strip of 16 rows by 64 of K, stored as granules of 16 bytes for each lane. Lane
4g + t has the strip's rows 2g and 2g + 1, which are the MMA's g and g + 8, and eight adjacent
channels of every 32. A plain block is four granules: the A operand of each MMA.

A packed block is three: the weights' low bytes, and then four bits of each high byte, which are the
sign and the exponent's bits 3 to 1. The rest of the exponent is implied, because the matrix is
scaled by a power of two that brings nearly all weights into [2^-15, 2). The few others are
escapes, listed for each block and patched into the registers. Decoding is exact.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.threads import Registers, ballot, from_lane, highest_bit, integer_op, keep_rolled, lane_index

STRIP_ROWS = gl.constexpr(16)
BLOCK_DEPTH = gl.constexpr(64)
ESCAPE_SLOTS = gl.constexpr(8)
WINDOW_EXPONENTS, FIRST_EXPONENT = 16, 112
LARGEST_SHIFT = 24  # of the exponent; sums of the scaled weights keep nearly all of FP32's range
LARGEST_SCALED_WEIGHT = 2.0**96  # so that scaling is not what makes a product overflow
IS_ESCAPE = 1 << 10  # an escape is: its value in the high half, this bit, its lane, its register and its half


class Blocks(NamedTuple):
    words: torch.Tensor  # int32 [strips, K / 64, granules, 32 lanes, 4]
    escapes: torch.Tensor  # int32 [strips, K / 64, slots]; unused if the blocks are plain
    factor: float  # undoes the scaling


def in_lane_order(rows: torch.Tensor) -> torch.Tensor:
    """`[n, k]` -> `[strips, blocks, 32 lanes, 32]`, in the order of a lane's registers."""
    n, k = rows.shape
    # strip, g, row half, block, K half, t, MMA, column half, element
    return (
        rows.view(n // 16, 8, 2, k // 64, 2, 4, 2, 2, 2)
        .permute(0, 3, 1, 5, 4, 6, 7, 2, 8)
        .reshape(n // 16, k // 64, 32, 32)
    )


def _as_granules(lane_bytes: torch.Tensor) -> torch.Tensor:
    return lane_bytes.contiguous().view(torch.int32).unflatten(3, (-1, 4)).transpose(2, 3).contiguous()


def plain_blocks(rows: torch.Tensor) -> Blocks:
    words = _as_granules(in_lane_order(rows))
    return Blocks(words, words.new_zeros(ESCAPE_SLOTS.value), 1.0)


def _best_shift(rows: torch.Tensor) -> int:
    """What to add to the exponents so that the most fall inside the window."""
    counts = torch.bincount((rows.view(torch.int16).int() >> 7 & 0xFF).flatten(), minlength=256)
    return FIRST_EXPONENT - int(counts.unfold(0, WINDOW_EXPONENTS, 1).sum(dim=1).argmax())


def packed_blocks(rows: torch.Tensor) -> Blocks | None:
    """None if a block has too many escapes, or if the weights do not survive scaling."""
    shift = max(-LARGEST_SHIFT, min(_best_shift(rows), LARGEST_SHIFT))
    scaled = rows * 2.0**shift
    if not torch.equal((scaled * 2.0**-shift).view(torch.int16), rows.view(torch.int16)):
        return None
    if scaled.nan_to_num(0, 0, 0).abs().max() > LARGEST_SCALED_WEIGHT:
        return None
    bits = in_lane_order(scaled).view(torch.int16).int() & 0xFFFF
    is_escape = (bits >> 11 & 0xF != FIRST_EXPONENT >> 4).flatten(2)
    if is_escape.sum(dim=2).max() > ESCAPE_SLOTS.value:
        return None
    is_used, place = is_escape.to(torch.uint8).topk(ESCAPE_SLOTS.value)
    escapes = (bits.flatten(2).gather(2, place) << 16 | IS_ESCAPE | place.int()) * is_used

    # Of every eight weights, the first four's bits stay in place and the others' are rotated by half a byte.
    first, second = (bits >> 8 & 0x87).unflatten(3, (4, 2, 4)).unbind(4)
    nibbles = (first | second >> 4 | second.roll(-1, dims=4) << 4 & 0xFF).flatten(3)
    return Blocks(_as_granules(torch.cat([bits & 0xFF, nibbles], dim=3).to(torch.uint8)), escapes, 2.0**-shift)


@gluon.jit
def _select_bytes(first: gl.tensor, second: gl.tensor, selector: gl.tensor) -> gl.tensor:
    return integer_op("prmt.b32 $0, $1, $2, $3;", ",r,r,r", (first, second, selector))


@gluon.jit
def decode_block(words: Registers) -> Registers:
    """A lane's twelve words of a packed block -> its four A operands, but for the escapes."""
    nibbles = [words[8 + i] for i in indices(4)]
    rotated = [integer_op("shf.l.wrap.b32 $0, $1, $1, 4;", ",r", (word,)) for word in nibbles]
    highs = [(rotated if i % 2 else nibbles)[i // 2] for i in indices(8)]
    highs = [integer_op("lop3.b32 $0, $1, 0x87878787, $2, 0xEA;", ",r,r", (word, 0x38383838)) for word in highs]
    return [_select_bytes(words[i // 2], highs[i // 2], 0x7362 if i % 2 else 0x5140) for i in indices(16)]


@gluon.jit
def with_escapes(blocks: Registers, own_slot: gl.tensor) -> Registers:
    """Patches up to four decoded blocks. The lanes hold their slots, in order."""
    pending = ballot((own_slot != 0) & (lane_index() < len(blocks) * ESCAPE_SLOTS))
    while pending != 0:
        keep_rolled()
        slot = highest_bit(pending)
        escape = from_lane(own_slot, slot)
        register = gl.where(escape >> 5 & 31 == lane_index(), slot // ESCAPE_SLOTS * 16 + (escape >> 1 & 15), -1)
        selector = gl.where(escape & 1 == 0, 0x3276, 0x7610)
        blocks = [
            [
                gl.where(register == 16 * b + i, _select_bytes(blocks[b][i], escape, selector), blocks[b][i])
                for i in indices(16)
            ]
            for b in indices(len(blocks))
        ]
        pending ^= 1 << slot
    return blocks
