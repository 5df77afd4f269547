"""How the tuned kernels store NVFP4 weights, and how a thread decodes them.

An N tile is two strips of 16 rows. It is stored as a header and then one unit for every 128 of K,
in the order in which a warp reads it. A unit is four quarters: each strip's first 64 of K, then
each strip's second. Of a quarter, lane 4g + t owns scale block t of rows g and g + 8. The MMA does
not care in which order K is summed, so a lane simply reads those 16 channels of the activations.

A unit is the codes, as [4 quarters, 32 lanes, 4 words], and then each lane's eight scales. These
take 8 bytes. Normal ones take 5 if every row's lie within 32 consecutive E4M3 values, and 4 if
they are whole octaves apart, as MXFP4's are. The header then has each row's smallest.

A narrow expert may be padded by a lead of 64 channels, which come first and take no memory. In the place of their N
tiles of the gate and up, a kernel reads the first real one and gives it a factor of zero. A down N tile lacks the first
two quarters of its first unit. There a kernel reads whatever lies before them, and multiplies that by those zeros.
"""

import functools
from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.chunks import chunks
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_shared, load_shared_byte
from muse_kernels.hopper.threads import Registers, asm_pure, lane_index
from muse_kernels.moe.problem import PRODUCT_CORRECTION, Nvfp4Matrices

TILE_N = gl.constexpr(32)
UNIT_K = gl.constexpr(128)
HEADER_BYTES = gl.constexpr(128)  # half of it padding, which keeps the copies aligned
BASES_BYTES = gl.constexpr(HEADER_BYTES // 2)  # a header without its padding
QUARTER_BYTES = gl.constexpr(512)
CODE_BYTES = gl.constexpr(4 * QUARTER_BYTES)
LEAD_CHANNELS, LEAD_BYTES = gl.constexpr(UNIT_K // 2), gl.constexpr(2 * QUARTER_BYTES)
OCTAVE_SCALE_BYTES, NARROW_SCALE_BYTES, FULL_SCALE_BYTES = 4, 5, 8
SMALLEST_NORMAL_SCALE, LARGEST_SCALE = 0x08, 0x7E
OCTAVE_STEPS = 8  # E4M3 values from one power of two to the next
NARROW_SCALE_STEPS = 32  # E4M3 values that five bits can count
RAISED_SCALE_BIAS = 0x7780  # added to a normal E4M3 scale on bits 4 to 10, it gives that scale raised, as BF16

# Eight integer operations spread a word over four pairs of BF16, each code on bits 15, 8, 7 and 6.
# No plain shifts can do that, but these are an invertible map over GF(2), and its inverse is what is stored.
SPREAD_CODES = """
.reg .b32 a, b, c, d, r, t;
shf.r.wrap.b32 r, $4, $4, 6;
and.b32 a, $4, 0x81C081C0;
shl.b32 t, r, 2;   lop3.b32 b, $4, t, 0x81C081C0, 0x28;
shl.b32 t, $4, 4;  lop3.b32 c, r, t, 0x81C081C0, 0x28;
shl.b32 t, $4, 6;  lop3.b32 d, r, t, 0x81C081C0, 0x28;
"""
SCALE_CODES = """
.reg .b16 upper, lower;
mov.b32 {upper, lower}, $5;
mov.b32 t, {upper, upper};  mul.bf16x2 $0, a, t;  mul.bf16x2 $2, c, t;
mov.b32 t, {lower, lower};  mul.bf16x2 $1, b, t;  mul.bf16x2 $3, d, t;
"""
SPREAD_WORD = gl.constexpr("{" + SPREAD_CODES + "mov.b32 $0, a;  mov.b32 $1, b;  mov.b32 $2, c;  mov.b32 $3, d; }")
DECODE_WORD = gl.constexpr("{" + SPREAD_CODES + SCALE_CODES + "}")
# E4M3 bits on 4 to 10 of a BF16 are the scale times 2^-120, subnormal or not.
RAISE_SCALES = gl.constexpr("""{
.reg .b32 t, up;
and.b32 t, $1, 0x07F007F0;
mov.b32 up, 0x7B807B80;  mul.bf16x2 t, t, up;
mov.b32 up, 0x7B007B00;  mul.bf16x2 $0, t, up;
}""")


class StreamMatrices(NamedTuple):
    packed: torch.Tensor  # uint8 [experts, N tiles, header and units]; with a lead, the down one's last two are joined
    factors: torch.Tensor  # FP32 [experts]: multiplies a sum of decoded weights
    row_terms: torch.Tensor | None = None  # ordered so that each lane's four rows lie together


@gluon.constexpr_function
def unit_bytes(scale_bytes: int) -> int:
    return CODE_BYTES.value + 32 * scale_bytes


@gluon.constexpr_function
def n_tile_bytes(k: int, scale_bytes: int) -> int:
    return HEADER_BYTES.value + k // UNIT_K.value * unit_bytes(scale_bytes)


def _fitting_scale_bytes(scales: torch.Tensor) -> set[int]:
    """Returns every size that can hold these rows of E4M3 scales, which are given as bytes."""
    if scales.max() > LARGEST_SCALE:  # one is negative or a NaN
        return set()
    sizes = {FULL_SCALE_BYTES}
    if scales.min() >= SMALLEST_NORMAL_SCALE:
        steps = scales - scales.amin(dim=-1, keepdim=True)  # up from each row's smallest
        if steps.max() < NARROW_SCALE_STEPS:
            sizes.add(NARROW_SCALE_BYTES)
        if not (steps % OCTAVE_STEPS).any():
            sizes.add(OCTAVE_SCALE_BYTES)
    return sizes


def scale_bytes_for(*matrices_scales: torch.Tensor) -> int | None:
    """Returns the fewest bytes that hold a lane's eight scales, in every one of the matrices.

    The result is None if a scale is negative or not a number.
    """
    sizes = {OCTAVE_SCALE_BYTES, NARROW_SCALE_BYTES, FULL_SCALE_BYTES}
    for scales in matrices_scales:
        rows = scales.view(torch.uint8).reshape(-1, scales.shape[-1])
        for chunk in chunks(*rows.shape):
            sizes &= _fitting_scale_bytes(rows[chunk])
    return min(sizes, default=None)


def decoded_codes(word: int) -> int:
    """Returns the codes that DECODE_WORD takes from a stored word, as eight nibbles in order."""
    rotated = (word >> 6 | word << 26) & 0xFFFFFFFF
    pairs = (word, word ^ rotated << 2, rotated ^ word << 4, rotated ^ word << 6)
    halves = [pair >> shift for pair in pairs for shift in (0, 16)]
    return sum((half >> 12 & 8 | half >> 6 & 7) << 4 * i for i, half in enumerate(halves))


@functools.cache
def _stored_words(device: torch.device) -> torch.Tensor:
    """Inverts `decoded_codes` by Gauss-Jordan elimination.

    Entry `[place, byte]` of the `[4, 256]` result is the word that decodes to that byte of codes in that place.
    """
    rows = [(decoded_codes(1 << bit), 1 << bit) for bit in range(32)]
    for bit in range(32):
        pivot = rows.pop(next(i for i in range(bit, 32) if rows[i][0] >> bit & 1))
        rows = [(codes ^ pivot[0], word ^ pivot[1]) if codes >> bit & 1 else (codes, word) for codes, word in rows]
        rows.insert(bit, pivot)
    table = [[0] for _ in range(4)]
    for bit, (_, word) in enumerate(rows):
        table[bit // 8] += [known ^ word for known in table[bit // 8]]
    return torch.tensor(table, device=device).int()


def _as_bytes(words: torch.Tensor) -> torch.Tensor:
    """Views `[N tiles, units, ...]` words as `[N tiles, units, bytes]`."""
    return words.int().flatten(2).contiguous().view(torch.uint8)


def _pack_codes(codes: torch.Tensor, stored_words: torch.Tensor) -> torch.Tensor:
    # N tile, strip, row half, g, unit, K half, t, word, column half
    codes = codes.view(-1, 2, 2, 8, codes.shape[1] // 64, 2, 4, 4, 2).permute(0, 4, 5, 1, 3, 6, 7, 8, 2).flatten(-2)
    a, b, c, d = (stored_words[place][codes[..., place].int()] for place in range(4))
    return _as_bytes(a ^ b ^ c ^ d)


def _pack_scales(scales: torch.Tensor, scale_bytes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the N tiles' headers and the units' scales.

    A word's low half is row g's, and its high half row g + 8's.
    """
    scales = scales.long().view(-1, 2, 2, 8, scales.shape[1] // 8, 2, 4)  # N tile, strip, row half, g, unit, K half, t
    least = scales.amin(dim=(4, 5, 6), keepdim=True) * (scale_bytes != FULL_SCALE_BYTES)
    bases = (least << 4) + RAISED_SCALE_BIAS
    headers = _as_bytes((bases[:, :, 0] | bases[:, :, 1] << 16).transpose(1, 2)[:, None])[:, 0]
    headers = torch.nn.functional.pad(headers, (0, HEADER_BYTES.value - headers.shape[1]))
    upper, lower = (scales - least).permute(2, 5, 1, 0, 4, 3, 6).flatten(1, 2)  # quarter, N tile, unit, g, t
    pairs = upper | lower << 16
    if scale_bytes == FULL_SCALE_BYTES:
        return headers, _as_bytes(torch.stack([pairs[0] | pairs[1] << 8, pairs[2] | pairs[3] << 8], dim=-1))
    if scale_bytes == OCTAVE_SCALE_BYTES:
        return headers, _as_bytes(pairs[0] >> 3 | pairs[1] << 1 | pairs[2] << 5 | pairs[3] << 9)
    word = (pairs[3] & 0x10001) << 3 | pairs[0] << 4 | pairs[1] << 9 | pairs[2] << 14 | pairs[2] >> 18
    rest = upper[3] >> 1 | lower[3] >> 1 << 4
    return headers, torch.cat([_as_bytes(word), rest.flatten(2).to(torch.uint8)], dim=2)


def pack_n_tiles(matrices: Nvfp4Matrices, row_order: torch.Tensor, scale_bytes: int) -> StreamMatrices:
    experts, rows, half_k = matrices.codes.shape
    packed = matrices.codes.new_empty(experts, rows // TILE_N.value, n_tile_bytes(2 * half_k, scale_bytes))
    for chunk in chunks(rows, experts * half_k, TILE_N.value):
        codes, scales = (part.view(torch.uint8)[:, row_order[chunk]].flatten(0, 1) for part in matrices[:2])
        headers, unit_scales = _pack_scales(scales, scale_bytes)
        units = torch.cat([_pack_codes(codes, _stored_words(codes.device)), unit_scales], dim=2)
        n_tiles = torch.cat([headers, units.flatten(1)], dim=1).unflatten(0, (experts, -1))
        packed[:, chunk.start // TILE_N.value : chunk.stop // TILE_N.value] = n_tiles
    by_lane = row_order.view(-1, 4, 8).mT.flatten()
    row_terms = None if matrices.row_terms is None else matrices.row_terms[:, by_lane].contiguous()
    return StreamMatrices(packed, matrices.global_scales * PRODUCT_CORRECTION, row_terms)


def without_lead(gate_up: StreamMatrices, down: StreamMatrices, halves: int) -> list[StreamMatrices]:
    """Drops the lead from both matrices.

    Each expert's down N tiles get `LEAD_BYTES` before them, so that the first one too has something to read there.
    """
    headers, _, rest = down.packed.tensor_split([HEADER_BYTES.value, HEADER_BYTES.value + LEAD_BYTES.value], dim=2)
    n_tiles = torch.nn.functional.pad(torch.cat([headers, rest], dim=2).flatten(1), (LEAD_BYTES.value, 0))
    real = gate_up.packed[:, halves * LEAD_CHANNELS.value // TILE_N.value :]
    return [gate_up._replace(packed=real), down._replace(packed=n_tiles)]


@gluon.constexpr_function
def lead_n_tiles(up_rows: int, inner: int) -> int:
    return up_rows // inner * LEAD_CHANNELS.value // TILE_N.value


@gluon.jit
def stored_header(
    header: gl.tensor, is_down: gl.tensor, expert: gl.tensor, n_tile: gl.tensor, plan: gl.tuple
) -> gl.tensor:
    """Finds an N tile's header. `header` is where it would be if the lead were stored, and `plan` is any kernel's."""
    if plan.lead:
        UP_N_TILES: gl.constexpr = lead_n_tiles(plan.up_rows, plan.inner)
        UP_BYTES: gl.constexpr = n_tile_bytes(plan.padded_hidden, plan.scale_bytes)
        missing_ups = expert * UP_N_TILES + gl.minimum(n_tile, UP_N_TILES)
        missing_halves = expert * (plan.hidden // TILE_N - 1) + n_tile - 1
        header -= gl.where(is_down, missing_halves, missing_ups).to(gl.int64) * gl.where(is_down, LEAD_BYTES, UP_BYTES)
    return header


@gluon.jit
def first_unit(header: gl.tensor, is_down: gl.tensor, plan: gl.tuple) -> gl.tensor:
    return header + (gl.where(is_down, HEADER_BYTES - LEAD_BYTES, HEADER_BYTES) if plan.lead else HEADER_BYTES)


@gluon.jit
def n_tile_factor(factor: gl.tensor, is_down: gl.tensor, n_tile: gl.tensor, plan: gl.tuple) -> gl.tensor:
    """Returns the matrix's `factor`, or zero for an N tile of the lead."""
    if plan.lead:
        factor = gl.where(is_down | (n_tile >= lead_n_tiles(plan.up_rows, plan.inner)), factor, 0.0)
    return factor


@gluon.jit
def load_bases(header: gl.tensor) -> Registers:
    """Loads a word for each strip, with the values that the short scales of this lane's two rows are counted from."""
    return load_shared(header + (lane_index() >> 2) * 8, 2)


@gluon.jit
def load_scales(unit: gl.tensor, bases: Registers, SCALE_BYTES: gl.constexpr) -> Registers:
    """Loads a word for each quarter of a unit, with the raised BF16 scales of this lane's two rows."""
    if SCALE_BYTES == 8:
        first, second = load_shared(unit + CODE_BYTES + 8 * lane_index(), 2)
        scales = [asm_pure(RAISE_SCALES, ",r", (pair,)) for pair in (first << 4, first >> 4, second << 4, second >> 4)]
    elif SCALE_BYTES == 4:
        word = load_shared(unit + CODE_BYTES + 4 * lane_index(), 1)[0]
        pairs = (word << 7, word << 3, word >> 1, word >> 5)
        scales = [bases[quarter % 2] + (pairs[quarter] & 0x07800780) for quarter in indices(4)]
    else:
        word = load_shared(unit + CODE_BYTES + 4 * lane_index(), 1)[0]
        rest = load_shared_byte(unit + CODE_BYTES + 128 + lane_index())
        third = asm_pure("shf.r.wrap.b32 $0, $1, $1, 10;", ",r", (word,))
        pairs = (word, word >> 5, third, (rest * 0x20020 & 0x01E001E0) | (word << 1 & 0x00100010))
        scales = [bases[quarter % 2] + (pairs[quarter] & 0x01F001F0) for quarter in indices(4)]
    return scales


@gluon.jit
def load_codes(unit: gl.tensor, QUARTER: gl.constexpr) -> Registers:
    return load_shared(unit + QUARTER * QUARTER_BYTES + lane_index() * 16, 4)


@gluon.jit
def spread_word(word: gl.tensor) -> Registers:
    """Turns eight codes into this thread's A operand for 16 of K, without their scales and exactly 2^126 too small."""
    return gl.inline_asm_elementwise(SPREAD_WORD, "=r,=r,=r,=r,r", [word], (gl.int32,) * 4, True, 1)


@gluon.jit
def decode_word(word: gl.tensor, scales: gl.tensor) -> Registers:
    """Turns eight codes and their scales into this thread's A operand for 16 of K, exactly 2^7 too small."""
    return gl.inline_asm_elementwise(DECODE_WORD, "=r,=r,=r,=r,r,r", [word, scales], (gl.int32,) * 4, True, 1)
