"""How BF16 weights are stored, in 12 bits where they allow it, and how a lane decodes them.

A block is an N tile of 64 rows by 64 of K. Each warp of a warpgroup has a strip of 16 of those rows,
stored as vectors of 16 bytes for each lane. Lane 4g + t has the strip's rows 2g and 2g + 1, which
are the MMA's g and g + 8. A plain strip is four vectors: the A operand of each MMA.

A packed strip is three: the weights' low bytes, and then four bits of each high byte, which are the
sign and the exponent's bits 3 to 1. The rest of the exponent is implied, because the matrix is
scaled by a power of two that brings nearly all weights into [2^-15, 2). The few others are
escapes, listed for each strip at the end of the block and patched into the registers. Decoding is exact.

Where rows differ too much for one scale, each has its own, and a row of zeros is stored as ones with a factor of zero.
The last N tile is filled up with rows whose products are never stored.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.chunks import chunks
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_shared
from muse_kernels.hopper.numbers import prmt
from muse_kernels.hopper.threads import Registers, asm_pure, ballot, lane_index, no_unroll, opaque

BLOCK_N = gl.constexpr(64)
BLOCK_K = gl.constexpr(64)
ESCAPE_SLOTS = (4, 8)  # for each strip. A matrix takes the fewest that will do for all its strips.
WARP_LOAD_BYTES = gl.constexpr(512)  # a vector for each lane
PLAIN_BLOCK_BYTES = gl.constexpr(16 * WARP_LOAD_BYTES)
ROW_BLOCK_WORDS = gl.constexpr(BLOCK_K // 2)  # of one row of a block
ESCAPES_AT = gl.constexpr(12 * WARP_LOAD_BYTES)  # in a packed block
WINDOW_EXPONENTS, FIRST_EXPONENT = 16, 112
LARGEST_SHIFT = (
    24  # With no larger a shift of the exponent, sums of the scaled weights keep nearly all of FP32's range.
)
LARGEST_SCALED_WEIGHT = 2.0**96  # so that scaling is not what makes a product overflow
IS_ESCAPE = 1 << 10  # an escape is: its value in the high half, this bit, its lane, its register and its half


class Blocks(NamedTuple):
    words: torch.Tensor  # int32 [N tiles, K / 64, words of a block]
    factor: float  # undoes the scaling
    row_factors: torch.Tensor | None = None  # FP32 [64 * N tiles], used in place of `factor`


def _in_lane_order(rows: torch.Tensor) -> torch.Tensor:
    """Reorders `[n, k]` to `[N tiles, blocks, 4 strips, 32 lanes, 32]`, in the order of a lane's registers."""
    n, k = rows.shape
    # N tile, strip, g, row half, block, MMA, column half, t, element
    ordered = rows.view(n // 64, 4, 8, 2, k // 64, 4, 2, 4, 2).permute(0, 4, 1, 2, 7, 5, 6, 3, 8)
    return ordered.reshape(n // 64, k // 64, 4, 32, 32)


def _as_vectors(lane_bytes: torch.Tensor) -> torch.Tensor:
    return lane_bytes.contiguous().view(torch.int32).unflatten(4, (-1, 4)).transpose(3, 4).flatten(2)


def _n_tile_chunks(rows: torch.Tensor) -> Iterator[tuple[slice, slice]]:
    """Yields slices of a few N tiles at a time, each with the slice of their rows."""
    for n_tiles in chunks(triton.cdiv(len(rows), BLOCK_N.value), BLOCK_N.value * rows[0].nbytes):
        yield n_tiles, slice(BLOCK_N.value * n_tiles.start, BLOCK_N.value * n_tiles.stop)


def _whole_n_tiles(rows: torch.Tensor) -> torch.Tensor:
    return F.pad(rows, (0, 0, 0, -len(rows) % BLOCK_N.value), value=1.0)


def _empty_words(rows: torch.Tensor, block_bytes: int) -> torch.Tensor:
    shape = triton.cdiv(len(rows), BLOCK_N.value), rows.shape[1] // BLOCK_K.value, block_bytes // 4
    return rows.new_empty(shape, dtype=torch.int32)


def plain_blocks(rows: torch.Tensor) -> Blocks:
    words = _empty_words(rows, PLAIN_BLOCK_BYTES.value)
    for n_tiles, chunk in _n_tile_chunks(rows):
        words[n_tiles] = _as_vectors(_in_lane_order(_whole_n_tiles(rows[chunk])))
    return Blocks(words, 1.0)


def row_major_blocks(rows: torch.Tensor) -> Blocks:
    """Views contiguous `[n, k]` as `[n, K / 64, 32]`. Only the direct kernel reads that layout."""
    return Blocks(rows.view(torch.int32).view(len(rows), -1, ROW_BLOCK_WORDS.value), 1.0)


def _exponent_counts(rows: torch.Tensor, each_row: bool) -> torch.Tensor:
    """Counts each exponent, as `[rows or 1, 256]`. Zeros do not count, since no scale brings them into the window."""
    exponents = (rows.view(torch.int16) >> 7 & 0xFF).int()
    groups = len(rows) if each_row else 1
    if each_row:
        exponents += 256 * torch.arange(groups, dtype=torch.int32, device=rows.device)[:, None]
    return F.pad(torch.bincount(exponents.flatten(), minlength=256 * groups).view(groups, 256)[:, 1:], (1, 0))


def _best_scales(counts: torch.Tensor) -> torch.Tensor:
    """Returns the powers of two that bring the most of the counted exponents into the window."""
    shifts = FIRST_EXPONENT - counts.unfold(1, WINDOW_EXPONENTS, 1).sum(dim=2).argmax(dim=1)
    return (shifts.clamp(-LARGEST_SHIFT, LARGEST_SHIFT) + 127 << 23).int().view(torch.float32)


def _row_factors(rows: torch.Tensor) -> torch.Tensor:
    scales = _best_scales(_exponent_counts(rows, each_row=True))
    return torch.where((rows != 0).any(dim=1), 1 / scales, 0)


def _scaled(rows: torch.Tensor, factors: torch.Tensor) -> torch.Tensor | None:
    """Returns the whole N tiles that are stored, or None if the weights do not survive scaling."""
    factors = factors.bfloat16()[:, None]
    scaled = torch.where(factors == 0, torch.ones_like(factors).copysign(rows), rows / factors)
    is_exact = torch.equal((scaled * factors).view(torch.int16), rows.view(torch.int16))
    if is_exact and scaled.nan_to_num(0, 0, 0).abs().max() <= LARGEST_SCALED_WEIGHT:
        return _whole_n_tiles(scaled)
    return None


def _is_escape(lanes: torch.Tensor) -> torch.Tensor:
    """Marks the escapes among weights that are in the lanes' order, as `[N tiles, blocks, 4 strips, weights]`."""
    return (lanes.view(torch.int16) >> 11 & 0xF != FIRST_EXPONENT >> 4).flatten(3)


def _packed_words(lanes: torch.Tensor, slots: int) -> torch.Tensor:
    bits = lanes.view(torch.int16).int() & 0xFFFF
    is_used, place = _is_escape(lanes).to(torch.uint8).topk(slots)
    escapes = (bits.flatten(3).gather(3, place) << 16 | IS_ESCAPE | place.int()) * is_used

    # Of every eight weights, the first four's bits stay in place and the others' are rotated by half a byte.
    first, second = (bits >> 8 & 0x87).unflatten(4, (4, 2, 4)).unbind(5)
    nibbles = (first | second >> 4 | second.roll(-1, dims=5) << 4 & 0xFF).flatten(4)
    vectors = _as_vectors(torch.cat([bits & 0xFF, nibbles], dim=4).to(torch.uint8))
    return torch.cat([vectors, escapes.flatten(2)], dim=2)


def _packed_with(rows: torch.Tensor, factors: torch.Tensor) -> torch.Tensor | None:
    """Packs the blocks' words with these factors of the rows. Returns None if that cannot be done exactly."""
    most_escapes = 0
    for _, chunk in _n_tile_chunks(rows):
        if (scaled := _scaled(rows[chunk], factors[chunk])) is None:
            return None
        most_escapes = max(most_escapes, int(_is_escape(_in_lane_order(scaled)).sum(dim=3, dtype=torch.int16).max()))
        if most_escapes > ESCAPE_SLOTS[-1]:
            return None
    slots = min(slots for slots in ESCAPE_SLOTS if slots >= most_escapes)
    words = _empty_words(rows, ESCAPES_AT.value + 16 * slots)
    for n_tiles, chunk in _n_tile_chunks(rows):
        scaled = _scaled(rows[chunk], factors[chunk])
        assert scaled is not None
        words[n_tiles] = _packed_words(_in_lane_order(scaled), slots)
    return words


def packed_blocks(rows: torch.Tensor) -> Blocks | None:
    """Packs the weights in 12 bits. Returns None if a strip has too many escapes, or if they do not survive scaling."""
    parts = [rows[chunk] for _, chunk in _n_tile_chunks(rows)]
    factor = 1 / _best_scales(torch.stack([_exponent_counts(part, each_row=False) for part in parts]).sum(dim=0))
    if (words := _packed_with(rows, factor.expand(len(rows)))) is not None:
        return Blocks(words, float(factor))
    factors = torch.cat([_row_factors(part) for part in parts])
    if (words := _packed_with(rows, factors)) is not None:
        return Blocks(words, 1.0, F.pad(factors, (0, -len(rows) % BLOCK_N.value)))
    return None


def _lane_bytes(words: torch.Tensor) -> torch.Tensor:
    """Undoes `_as_vectors`."""
    return words.unflatten(2, (4, -1, 32, 4)).transpose(3, 4).flatten(4).contiguous().view(torch.uint8)


def _unpacked_bits(words: torch.Tensor) -> torch.Tensor:
    vectors, escapes = words.tensor_split([ESCAPES_AT.value // 4], dim=2)
    low, nibbles = _lane_bytes(vectors).int().tensor_split([32], dim=4)
    first = nibbles.unflatten(4, (4, 4))
    high = torch.stack([first, first << 4 | first.roll(1, dims=5) >> 4], dim=5).flatten(4) & 0x87 | FIRST_EXPONENT >> 1
    bits = (high << 8 | low).flatten(3)
    escapes = escapes.unflatten(2, (4, -1))
    *strip, _ = used = escapes.nonzero(as_tuple=True)
    bits[(*strip, escapes[used] & IS_ESCAPE - 1)] = escapes[used] >> 16
    return bits.short()


def rows_of(blocks: Blocks) -> torch.Tensor:
    """Returns the BF16 `[n, k]` that the blocks were made of, with the rows that fill up the last N tile."""
    n_tiles, k_blocks, words = blocks.words.shape
    is_plain = 4 * words == PLAIN_BLOCK_BYTES.value
    rows = blocks.words.new_empty(BLOCK_N.value * n_tiles, BLOCK_K.value * k_blocks, dtype=torch.bfloat16)
    for chunk_n_tiles, chunk in _n_tile_chunks(rows):
        lanes = (_lane_bytes if is_plain else _unpacked_bits)(blocks.words[chunk_n_tiles]).view(torch.bfloat16)
        ordered = lanes.view(-1, k_blocks, 4, 8, 4, 4, 2, 2, 2).permute(0, 2, 3, 7, 1, 5, 6, 4, 8)
        rows[chunk] = ordered.flatten(4).flatten(0, 3)
    if blocks.row_factors is not None:
        return rows.mul_(blocks.row_factors.bfloat16()[:, None])
    return rows if is_plain else rows.mul_(blocks.factor)


@gluon.constexpr_function
def strip_vectors(block_bytes: int) -> int:
    return block_bytes // (4 * WARP_LOAD_BYTES.value)


@gluon.constexpr_function
def escape_slots(block_bytes: int) -> int:
    return block_bytes % (4 * WARP_LOAD_BYTES.value) // 16


@gluon.jit
def decode_strip(words: Registers) -> Registers:
    """Turns a lane's twelve words of a packed strip into its four A operands. The escapes are not yet patched."""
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


class LoadedStrip(NamedTuple):
    """A strip as it is stored, before it is decoded."""

    words: Registers  # this lane's
    slots: gl.tensor  # the address of its escapes
    escape: gl.tensor  # the first of them


@gluon.jit
def load_strip(block: gl.tensor, strip: gl.tensor, BLOCK_BYTES: gl.constexpr) -> LoadedStrip:
    """Loads this lane's part of a strip from a block in shared memory."""
    VECTORS: gl.constexpr = strip_vectors(BLOCK_BYTES)
    address = block + strip * VECTORS * WARP_LOAD_BYTES + 16 * lane_index()
    vectors = [load_shared(address + i * WARP_LOAD_BYTES, 4) for i in indices(VECTORS)]
    slots = block + ESCAPES_AT + 4 * escape_slots(BLOCK_BYTES) * strip
    escape = load_shared(slots, 1)[0] if escape_slots(BLOCK_BYTES) else gl.to_tensor(0)
    return LoadedStrip([vectors[i // 4][i % 4] for i in indices(4 * VECTORS)], slots, escape)


@gluon.jit
def strip_operands(strip: LoadedStrip, BLOCK_BYTES: gl.constexpr) -> Registers:
    """Returns this lane's four A operands, decoded and patched if the strip is packed."""
    operands = strip.words
    if escape_slots(BLOCK_BYTES):
        operands = _with_escapes(decode_strip(operands), strip.slots, strip.escape, escape_slots(BLOCK_BYTES))
    return operands
