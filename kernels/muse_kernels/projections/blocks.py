"""How BF16 weights are stored, in 12 bits where they allow it, and how a lane decodes them.

A block is an N tile of 64 rows by 64 of K. Each warp of a warpgroup has a strip of 16 of those rows,
stored as vectors of 16 bytes for each lane. Lane 4g + t has the strip's rows 2g and 2g + 1, which
are the MMA's g and g + 8. A plain strip is four vectors: the A operand of each MMA.

A packed strip is three: the weights' low bytes, and then four bits of each high byte, which are the
sign and the exponent's bits 3 to 1. The rest of the exponent is implied, because the matrix is
scaled by a power of two that brings nearly all weights into [2^-15, 2). The few others are
escapes, listed for each strip at the end of the block and patched into the registers. Decoding is exact.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_shared
from muse_kernels.hopper.numbers import prmt
from muse_kernels.hopper.threads import Registers, asm_pure, ballot, lane_index, no_unroll, opaque

BLOCK_N = gl.constexpr(64)
BLOCK_K = gl.constexpr(64)
ESCAPE_SLOTS = (4, 8)  # of each strip: the fewest that will do for the whole matrix
WARP_LOAD_BYTES = gl.constexpr(512)  # of a warp
PLAIN_BLOCK_BYTES = gl.constexpr(16 * WARP_LOAD_BYTES)
ESCAPES_AT = gl.constexpr(12 * WARP_LOAD_BYTES)  # in a packed block
WINDOW_EXPONENTS, FIRST_EXPONENT = 16, 112
LARGEST_SHIFT = 24  # of the exponent; sums of the scaled weights keep nearly all of FP32's range
LARGEST_SCALED_WEIGHT = 2.0**96  # so that scaling is not what makes a product overflow
IS_ESCAPE = 1 << 10  # an escape is: its value in the high half, this bit, its lane, its register and its half


class Blocks(NamedTuple):
    words: torch.Tensor  # int32 [N tiles, K / 64, words of a block]
    factor: float  # undoes the scaling


def _in_lane_order(rows: torch.Tensor) -> torch.Tensor:
    """`[n, k]` -> `[N tiles, blocks, 4 strips, 32 lanes, 32]`, in the order of a lane's registers."""
    n, k = rows.shape
    # N tile, strip, g, row half, block, MMA, column half, t, element
    ordered = rows.view(n // 64, 4, 8, 2, k // 64, 4, 2, 4, 2).permute(0, 4, 1, 2, 7, 5, 6, 3, 8)
    return ordered.reshape(n // 64, k // 64, 4, 32, 32)


def _as_vectors(lane_bytes: torch.Tensor) -> torch.Tensor:
    return lane_bytes.contiguous().view(torch.int32).unflatten(4, (-1, 4)).transpose(3, 4).flatten(2)


def plain_blocks(rows: torch.Tensor) -> Blocks:
    return Blocks(_as_vectors(_in_lane_order(rows)), 1.0)


def _best_shift(rows: torch.Tensor) -> int:
    """What to add to the exponents so that the most fall inside the window."""
    counts = torch.bincount((rows.view(torch.int16).int() >> 7 & 0xFF).flatten(), minlength=256)
    return FIRST_EXPONENT - int(counts.unfold(0, WINDOW_EXPONENTS, 1).sum(dim=1).argmax())


def packed_blocks(rows: torch.Tensor) -> Blocks | None:
    """None if a strip has too many escapes, or if the weights do not survive scaling."""
    shift = max(-LARGEST_SHIFT, min(_best_shift(rows), LARGEST_SHIFT))
    scaled = rows * 2.0**shift
    if not torch.equal((scaled * 2.0**-shift).view(torch.int16), rows.view(torch.int16)):
        return None
    if scaled.nan_to_num(0, 0, 0).abs().max() > LARGEST_SCALED_WEIGHT:
        return None
    bits = _in_lane_order(scaled).view(torch.int16).int() & 0xFFFF
    is_escape = (bits >> 11 & 0xF != FIRST_EXPONENT >> 4).flatten(3)
    most = int(is_escape.sum(dim=3).max())
    if most > ESCAPE_SLOTS[-1]:
        return None
    is_used, place = is_escape.to(torch.uint8).topk(min(slots for slots in ESCAPE_SLOTS if slots >= most))
    escapes = (bits.flatten(3).gather(3, place) << 16 | IS_ESCAPE | place.int()) * is_used

    # Of every eight weights, the first four's bits stay in place and the others' are rotated by half a byte.
    first, second = (bits >> 8 & 0x87).unflatten(4, (4, 2, 4)).unbind(5)
    nibbles = (first | second >> 4 | second.roll(-1, dims=5) << 4 & 0xFF).flatten(4)
    vectors = _as_vectors(torch.cat([bits & 0xFF, nibbles], dim=4).to(torch.uint8))
    return Blocks(torch.cat([vectors, escapes.flatten(2)], dim=2), 2.0**-shift)


def _lane_bytes(words: torch.Tensor) -> torch.Tensor:
    """Undoes `_as_vectors`."""
    return words.unflatten(2, (4, -1, 32, 4)).transpose(3, 4).flatten(4).contiguous().view(torch.uint8)


def _unpacked_bits(words: torch.Tensor) -> torch.Tensor:
    vectors, escapes = words.tensor_split([ESCAPES_AT.value // 4], dim=2)
    low, nibbles = _lane_bytes(vectors).int().tensor_split([32], dim=4)
    first = nibbles.unflatten(4, (4, 4))
    high = torch.stack([first, first << 4 | first.roll(1, dims=5) >> 4], dim=5).flatten(4) & 0x87 | FIRST_EXPONENT >> 1
    bits, escapes = (high << 8 | low).flatten(3), escapes.unflatten(2, (4, -1))
    *strip, _ = used = escapes.nonzero(as_tuple=True)
    bits[(*strip, escapes[used] & IS_ESCAPE - 1)] = escapes[used] >> 16
    return bits.short()


def rows_of(blocks: Blocks) -> torch.Tensor:
    """The BF16 `[n, k]` that the blocks were made of."""
    n_tiles, k_blocks, words = blocks.words.shape
    is_plain = 4 * words == PLAIN_BLOCK_BYTES.value
    lanes = (_lane_bytes if is_plain else _unpacked_bits)(blocks.words).view(torch.bfloat16)
    rows = (
        lanes.view(n_tiles, k_blocks, 4, 8, 4, 4, 2, 2, 2).permute(0, 2, 3, 7, 1, 5, 6, 4, 8).flatten(4).flatten(0, 3)
    )
    return rows if is_plain else rows * blocks.factor


@gluon.constexpr_function
def strip_vectors(block_bytes: int) -> int:
    return block_bytes // (4 * WARP_LOAD_BYTES.value)


@gluon.constexpr_function
def escape_slots(block_bytes: int) -> int:
    return block_bytes % (4 * WARP_LOAD_BYTES.value) // 16


@gluon.jit
def decode_strip(words: Registers) -> Registers:
    """A lane's twelve words of a packed strip -> its four A operands, but for the escapes."""
    nibbles = [words[8 + i] for i in indices(4)]
    rotated = [asm_pure("shf.l.wrap.b32 $0, $1, $1, 4;", ",r", (word,)) for word in nibbles]
    highs = [(rotated if i % 2 else nibbles)[i // 2] for i in indices(8)]
    highs = [asm_pure("lop3.b32 $0, $1, 0x87878787, $2, 0xEA;", ",r,r", (word, 0x38383838)) for word in highs]
    return [prmt(words[i // 2], highs[i // 2], 0x7362 if i % 2 else 0x5140) for i in indices(16)]


@gluon.jit
def _with_escapes(operands: Registers, slots: gl.tensor, escape: gl.tensor, SLOTS: gl.constexpr) -> Registers:
    """Patches a decoded strip. The slots in use come first, and `escape` is the very first."""
    slot = 0
    while ballot(escape != 0) != 0:
        no_unroll()
        slot += 1
        following = load_shared(slots + 4 * (slot & SLOTS - 1), 1)[0]
        registers = opaque((escape >> 5 & 31 == lane_index()).to(gl.int32) << (escape >> 1 & 15))
        selector = gl.where(escape & 1 == 0, 0x3276, 0x7610)
        operands = [
            gl.where(registers & 1 << i != 0, prmt(operands[i], escape, selector), operands[i]) for i in indices(16)
        ]
        escape = gl.where(slot < SLOTS, following, 0)
    return operands


@gluon.jit
def load_strip(block: gl.tensor, strip: gl.tensor, BLOCK_BYTES: gl.constexpr) -> Registers:
    """This lane's four A operands, from a block in shared memory."""
    VECTORS: gl.constexpr = strip_vectors(BLOCK_BYTES)
    own = block + strip * VECTORS * WARP_LOAD_BYTES + 16 * lane_index()
    vectors = [load_shared(own + i * WARP_LOAD_BYTES, 4) for i in indices(VECTORS)]
    operands = [vectors[i // 4][i % 4] for i in indices(4 * VECTORS)]
    if escape_slots(BLOCK_BYTES):
        slots = block + ESCAPES_AT + 4 * escape_slots(BLOCK_BYTES) * strip
        operands = _with_escapes(decode_strip(operands), slots, load_shared(slots, 1)[0], escape_slots(BLOCK_BYTES))
    return operands
