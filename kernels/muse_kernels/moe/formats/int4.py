"""INT4 in a unit: a weight is `(code - zero point) * scale`, in BF16 or FP16, for groups of 32, 64 or 128.

A byte of codes has row g in its low nibble and row g + 8 in its high one. Either is masked where it lies, which in BF16
gives a multiple of 2^-133, and in FP16 is added to 1024. So row g + 8 comes out 16 times too large, and its scales are
stored as much smaller. Taking away the zero point is exact, and multiplying by the scale is the only rounding.

After the codes, each set of lanes that share their groups has a word of two scales for each quarter, or in groups of
128 for each strip. Any zero points follow, as a word for each such set with a byte for each quarter. The header is
unused.
"""

import functools
import math

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from muse_kernels.hopper.compile_time import indices
from muse_kernels.hopper.memory import load_shared
from muse_kernels.hopper.numbers import prmt
from muse_kernels.hopper.threads import Registers, asm_pure, lane_index
from muse_kernels.moe.layout import (
    CODE_BYTES,
    HEADER_BYTES,
    UNIT_K,
    WeightFormat,
    pack_codes,
)
from muse_kernels.moe.problem import SYMMETRIC_ZERO, Int4Matrices, group_of

MOST_INT4_SCALE = 256  # Any smaller one is only ever raised, which is exact.
# The exponent just above an expert's largest stored scale, and that of the step between two of row g's masked codes.
SCALE_AND_STEP_EXPONENTS = {torch.bfloat16: (127, -133), torch.float16: (12, 0)}
HIGH_NIBBLE_GAIN = 16
FP16_1024 = gl.constexpr(0x64006400)
SYMMETRIC_ZEROS = gl.constexpr(SYMMETRIC_ZERO << 20 | SYMMETRIC_ZERO)  # of rows g + 8 and g, as if masked


@gluon.constexpr_function
def _lane_sets(group: int) -> int:
    """Lanes 4g and 4g + 1 have 32 channels of a quarter between them."""
    return 16 if group == 32 else 8


@gluon.constexpr_function
def _scale_words(group: int) -> int:
    return 2 if group == UNIT_K.value else 4


def scales_can_be_raised(*scales: torch.Tensor) -> bool:
    """Returns whether `with_raised_scales` keeps all of these exact. A NaN fails too."""
    return all(abs(extreme) < MOST_INT4_SCALE for matrix in scales for extreme in matrix.aminmax())


def int4_format(gate_up: Int4Matrices, down: Int4Matrices, lead: int) -> WeightFormat | None:
    """Chooses the largest group that lies within a unit and within a group of both matrices, even behind the lead."""
    if not scales_can_be_raised(gate_up.scales, down.scales):
        return None
    group = math.gcd(UNIT_K.value, lead, group_of(gate_up), group_of(down))
    element = "f16" if down.scales.dtype == torch.float16 else "bf16"
    has_zero_points = down.zero_points is not None
    scale_bytes = 4 * _lane_sets(group) * (_scale_words(group) + has_zero_points) // 32
    return WeightFormat(scale_bytes, "int4", element, group, has_zero_points)


def with_raised_scales(matrices: Int4Matrices) -> Int4Matrices:
    """Moves each expert's scales to the top of their range by a power of two, which its global scale makes up for."""
    top, step = SCALE_AND_STEP_EXPONENTS[matrices.scales.dtype]
    shifts = (top - matrices.scales.abs().amax(dim=(1, 2)).float().frexp().exponent).double()
    scales = (matrices.scales * shifts.exp2()[:, None, None]).to(matrices.scales.dtype)
    return matrices._replace(scales=scales, global_scales=(matrices.global_scales * (-shifts - step).exp2()).float())


@functools.cache
def _int4_words(device: torch.device) -> torch.Tensor:
    pairs = torch.arange(256, device=device)
    return torch.stack([(pairs & 15 | pairs >> 4 << 16) << 4 * register for register in range(4)]).int()


def _by_lane_set(values: torch.Tensor, group: int) -> torch.Tensor:
    """Reorders `[rows, groups]` to `[N tiles, units, g, lane set of that g, K half, strip, row half]`."""
    halves, sets = _scale_words(group) // 2, _lane_sets(group) // 8
    units = values.shape[1] // (halves * sets)
    return values.view(-1, 2, 2, 8, units, halves, sets).permute(0, 4, 3, 6, 5, 1, 2)


def pack_int4(matrices: Int4Matrices, rows: torch.Tensor, group: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the headers and the units of the N tiles that have these rows of every expert."""
    codes = pack_codes(matrices.codes[:, rows].flatten(0, 1), _int4_words(rows.device))
    upper, lower = _by_lane_set(matrices.scales[:, rows].flatten(0, 1), group).unbind(-1)
    parts = [codes, torch.stack([upper, lower / HIGH_NIBBLE_GAIN], dim=-1).flatten(2).view(torch.uint8)]
    if matrices.zero_points is not None:
        upper, lower = _by_lane_set(matrices.zero_points[:, rows].flatten(0, 1), group).unbind(-1)
        parts.append((upper | lower << 4).expand(*upper.shape[:4], 2, 2).flatten(2))
    return codes.new_zeros(len(codes), HEADER_BYTES.value), torch.cat(parts, dim=2)


@gluon.jit
def _masked(word: gl.tensor, MASK: gl.constexpr, form: WeightFormat) -> gl.tensor:
    """Keeps a nibble of each half, as a number of the format's element. ptxas would take two instructions for FP16."""
    if form.element == "f16":
        pair = asm_pure("lop3.b32 $0, $1, $2, $3, 0xEA;", ",r,r,r", (word, MASK, FP16_1024))
    else:
        pair = word & MASK
    return pair


@gluon.jit
def load_int4_scales(unit: gl.tensor, form: WeightFormat) -> Registers:
    """Loads two words for each quarter: the scales of this lane's two rows, and their zero points as masked codes."""
    WORDS: gl.constexpr = _scale_words(form.group)
    lane_set = lane_index() >> (1 if _lane_sets(form.group) == 16 else 2)
    scales = load_shared(unit + CODE_BYTES + 4 * WORDS * lane_set, WORDS)
    if form.has_zero_points:
        word = load_shared(unit + CODE_BYTES + 4 * (WORDS * _lane_sets(form.group) + lane_set), 1)[0]
        zeros = [prmt(word, 0, 0x4040 + 0x0101 * i) for i in indices(WORDS)]
    else:
        zeros = [gl.to_tensor(SYMMETRIC_ZEROS) for _ in indices(WORDS)]
    return [(scales[quarter % WORDS], _masked(zeros[quarter % WORDS], 0x00F0000F, form)) for quarter in indices(4)]


@gluon.constexpr_function
def _row_ptx(operation: str, element: str, row: int, terms: int) -> str:
    """Operates on a pair of weights `$1` and on their row's half of each later operand, which takes no instruction."""
    halves = "".join(f"mov.b32 {{h0, h1}}, ${2 + i}; mov.b32 t{i}, {{h{row}, h{row}}};" for i in range(terms))
    operands = ", ".join(f"t{i}" for i in range(terms))
    return f"{{ .reg .b16 h0, h1; .reg .b32 t0, t1; {halves} {operation}.rn.{element}x2 $0, $1, {operands}; }}"


@gluon.jit
def _by_row(OPERATION: gl.constexpr, operand: Registers, terms: Registers, form: WeightFormat) -> Registers:
    CONSTRAINTS: gl.constexpr = ",r" * (1 + len(terms))
    return [
        asm_pure(_row_ptx(OPERATION, form.element, i % 2, len(terms)), CONSTRAINTS, (operand[i],) + terms)
        for i in indices(4)
    ]


@gluon.jit
def _masked_codes(word: gl.tensor, form: WeightFormat) -> Registers:
    return [_masked(word >> 8 * (i // 2), 0x000F000F << 4 * (i % 2), form) for i in indices(4)]


@gluon.jit
def spread_int4(word: gl.tensor, zeros: gl.tensor, form: WeightFormat) -> Registers:
    """Turns eight codes into this thread's A operand for 16 of K, less their zero points but without their scales."""
    return _by_row("sub", _masked_codes(word, form), (zeros,), form)


@gluon.jit
def decode_int4(word: gl.tensor, scales: gl.tensor, zeros: gl.tensor, form: WeightFormat) -> Registers:
    """Turns eight codes into this thread's A operand for 16 of K."""
    if form.element == "bf16" and not form.has_zero_points:
        # Eight times a scale is exact, so one fused multiply-add rounds to the same weight.
        offsets = asm_pure("mul.rn.bf16x2 $0, $1, $2;", ",r,r", (scales, zeros | -0x7FFF8000))
        operand = _by_row("fma", _masked_codes(word, form), (scales, offsets), form)
    else:
        operand = _by_row("mul", spread_int4(word, zeros, form), (scales,), form)
    return operand
