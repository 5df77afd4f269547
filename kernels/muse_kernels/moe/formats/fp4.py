"""NVFP4 in a unit: E2M1 codes, with an E4M3 scale for every 16.

After the codes come each lane's eight scales. These take 8 bytes. Normal ones take 5 if every row's lie within 32
consecutive E4M3 values, and 4 if they are whole octaves apart, as MXFP4's are. The header then has each row's smallest.
"""

import functools

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.chunks import chunks
from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_shared, load_shared_byte
from muse_kernels.hopper.threads import Registers, asm_pure, lane_index
from muse_kernels.moe.layout import (
    CODE_BYTES,
    HEADER_BYTES,
    as_unit_bytes,
    pack_codes,
)
from muse_kernels.moe.problem import Nvfp4Matrices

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


def _pack_scales(scales: torch.Tensor, scale_bytes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the N tiles' headers and the units' scales.

    A word's low half is row g's, and its high half row g + 8's.
    """
    scales = scales.long().view(-1, 2, 2, 8, scales.shape[1] // 8, 2, 4)  # N tile, strip, row half, g, unit, K half, t
    least = scales.amin(dim=(4, 5, 6), keepdim=True) * (scale_bytes != FULL_SCALE_BYTES)
    bases = (least << 4) + RAISED_SCALE_BIAS
    headers = as_unit_bytes((bases[:, :, 0] | bases[:, :, 1] << 16).transpose(1, 2)[:, None])[:, 0]
    headers = torch.nn.functional.pad(headers, (0, HEADER_BYTES.value - headers.shape[1]))
    upper, lower = (scales - least).permute(2, 5, 1, 0, 4, 3, 6).flatten(1, 2)  # quarter, N tile, unit, g, t
    pairs = upper | lower << 16
    if scale_bytes == FULL_SCALE_BYTES:
        return headers, as_unit_bytes(torch.stack([pairs[0] | pairs[1] << 8, pairs[2] | pairs[3] << 8], dim=-1))
    if scale_bytes == OCTAVE_SCALE_BYTES:
        return headers, as_unit_bytes(pairs[0] >> 3 | pairs[1] << 1 | pairs[2] << 5 | pairs[3] << 9)
    word = (pairs[3] & 0x10001) << 3 | pairs[0] << 4 | pairs[1] << 9 | pairs[2] << 14 | pairs[2] >> 18
    rest = upper[3] >> 1 | lower[3] >> 1 << 4
    return headers, torch.cat([as_unit_bytes(word), rest.flatten(2).to(torch.uint8)], dim=2)


def pack_fp4(matrices: Nvfp4Matrices, rows: torch.Tensor, scale_bytes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the headers and the units of the N tiles that have these rows of every expert."""
    codes, scales = (part.view(torch.uint8)[:, rows].flatten(0, 1) for part in matrices[:2])
    headers, unit_scales = _pack_scales(scales, scale_bytes)
    return headers, torch.cat([pack_codes(codes, _stored_words(codes.device)), unit_scales], dim=2)


@gluon.jit
def load_fp4_scales(unit: gl.tensor, bases: Registers, SCALE_BYTES: gl.constexpr) -> Registers:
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
def spread_fp4(word: gl.tensor) -> Registers:
    """Turns eight codes into this thread's A operand for 16 of K, without their scales and exactly 2^126 too small."""
    return gl.inline_asm_elementwise(SPREAD_WORD, "=r,=r,=r,=r,r", [word], (gl.int32,) * 4, True, 1)


@gluon.jit
def decode_fp4(word: gl.tensor, scales: gl.tensor) -> Registers:
    """Turns eight codes and their scales into this thread's A operand for 16 of K, exactly 2^7 too small."""
    return gl.inline_asm_elementwise(DECODE_WORD, "=r,=r,=r,=r,r,r", [word, scales], (gl.int32,) * 4, True, 1)
